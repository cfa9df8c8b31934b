"""A network that remembers where it sits in its graph, so that it can be fed by running that."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import Contents, listing
from rnncheck.loaders.onnx.session import RNNS_OWN, Site, open_session
from rnncheck.loaders.sequences import FeedReader


@dataclass(frozen=True)
class GraphNetwork(Network):
    backends: tuple[str, ...] = ("onnxruntime",)
    graph: Any = field(default=None, repr=False, compare=False)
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

    def takes_graph_inputs(self, contents: Contents) -> bool:
        of_graph, given = {value.name for value in self.graph.model.graph.input}, contents.tensors.keys()
        return bool(self.sites and given & of_graph) and RNNS_OWN not in given - of_graph

    def is_reached_by(self, contents: Contents) -> bool:
        if not self.takes_graph_inputs(contents) or not all(site.place for site in self.sites):
            return True
        from rnncheck.loaders.onnx.capture import is_reached

        return is_reached(self.graph, self.sites, contents)

    def graph_inputs(self) -> list[dict[str, Any]]:
        """The name, shape and dtype of each input of the graph, and the output that it is carried from."""
        from rnncheck.loaders.onnx.capture import described_inputs

        return described_inputs(self.graph) if self.sites else []

    def feed(self, contents: Contents, layout: str | None) -> LayerInputs:
        """The RNN's inputs, from a file that holds either those or the graph's."""
        if self.takes_graph_inputs(contents):
            from rnncheck.loaders.onnx.capture import node_inputs

            can_carry = not (self.bidirectional or self.backwards)
            arrays = node_inputs(self.graph, self.sites, self, can_carry, contents)
            feed = FeedReader(arrays, self, "batch-first").feed()
        else:
            try:
                feed = FeedReader(contents, self, layout).feed()
            except InputError as error:
                if not (names := listing(each["name"] for each in self.graph_inputs())):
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
