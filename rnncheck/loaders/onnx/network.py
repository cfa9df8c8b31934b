"""A network that remembers where it sits in its graph, and the runtime that can run that."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rnncheck.cells.gated import LSTM, Gates
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import Contents, listing
from rnncheck.loaders.sequences import FeedReader

INSTALL = "pip install onnx onnxruntime"
RNNS_OWN = "inputs"
"""The name of the array that holds what the RNN itself is fed, and not what its graph is."""
_FATAL_ONLY = 4

Place = tuple[tuple[int, str], ...]
"""The way to a subgraph. Each step is a node's index, and the attribute of that node that holds a graph."""


def open_session(model: Any) -> Any:
    """A session for a model or a path, on one CPU thread.

    More would split the batch, and give each part its own int8 scale.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _FATAL_ONLY  # An error is raised too, and would otherwise be shown twice.
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def served_modes(cell: Gates) -> tuple[str, ...]:
    """The modes in which ONNX Runtime can run a cell of floats. It quantises no other cell than an LSTM."""
    return ("ieee", "int8") if cell is LSTM else ("ieee",)


@dataclass(frozen=True)
class Site:
    """One application of an RNN, by the names of the graph's values. An absent one is ""."""

    place: Place
    x: str
    start: tuple[str, ...]
    final: tuple[str, ...]
    lengths: str = ""
    one_step: bool = False
    """Whether the values are [B, features]. A node's have an axis for the steps or directions first."""
    batch_first: bool = False


@dataclass(frozen=True)
class GraphNetwork(Network):
    backends: tuple[str, ...] = ("onnxruntime",)
    graph: Any = field(default=None, repr=False, compare=False)
    """The file's `Graph`."""
    sites: tuple[Site, ...] = ()
    """The places at which the graph applies it. One that was found by its weights' names has none."""
    in_float64: bool = False
    backwards: bool = False
    """Whether it runs from the last step to the first. It is then audited on reversed inputs."""

    def runtime_failure(self) -> str | None:
        """The reason why ONNX Runtime cannot run the file that this network is from, if it cannot."""
        try:
            open_session(self.graph.path)
        except Exception as error:  # ONNX Runtime's errors have no common type.
            return summary(error)
        return "it has no RNN in float64" if self.in_float64 else None

    def _takes_graph_inputs(self, contents: Contents) -> bool:
        of_graph, given = self.graph.inputs.keys(), contents.tensors.keys()
        return bool(self.sites and given & of_graph) and RNNS_OWN not in given - of_graph

    def is_reached_by(self, contents: Contents) -> bool:
        """Whether the graph runs this RNN at all for these inputs."""
        if not self._takes_graph_inputs(contents) or not all(site.place for site in self.sites):
            return True
        return next(self.graph.applications(self.sites, contents), None) is not None

    def feed(self, contents: Contents, layout: str | None) -> LayerInputs:
        """The RNN's inputs, from a file that holds either those or the graph's."""
        if self._takes_graph_inputs(contents):
            feed = FeedReader(self.graph.inputs_of(self, contents), self, "batch-first").feed()
        else:
            try:
                feed = FeedReader(contents, self, layout).feed()
            except InputError as error:
                if not (self.sites and (names := listing(self.graph.needed))):
                    raise
                raise InputError(f"{error} If these are the graph's inputs, call them {names}.") from error
        return _reversed(feed) if self.backwards else feed


def _reversed(feed: LayerInputs) -> LayerInputs:
    """Each row's sequence from its end to its start. Padding stays at the end."""
    steps = torch.arange(feed.steps).expand(feed.batch, -1)
    lengths = feed.steps if feed.lengths is None else feed.lengths[:, None]
    mirrored = torch.where(steps < lengths, lengths - 1 - steps, steps)
    rows = torch.arange(feed.batch)[:, None]

    def boundaries(marks: Tensor) -> Tensor:
        """The reversed marks. A reset lies between two steps, and is now met before the other one."""
        return marks[rows, mirrored].roll(1, 1) * (steps > 0)

    turned = feed.rearranged(lambda values: values[rows, mirrored])
    resets = None if feed.resets is None else boundaries(feed.resets)
    stored = feed.stored and replace(feed.stored, index=boundaries(feed.stored.index))
    return replace(turned, resets=resets, stored=stored)
