"""Starting ONNX Runtime, and where in a graph an RNN is applied. It needs no extra to be imported."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

INSTALL = "pip install onnx onnxruntime"
_FATAL_ONLY = 4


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


Place = tuple[tuple[int, str], ...]
"""The way to a subgraph. Each step is a node's index, and the attribute of that node that holds a graph."""

RNNS_OWN = "inputs"
"""The name of the array that holds what the RNN itself is fed, and not what its graph is."""
CARRY = "carry"
"""The name of the entry in which a user pairs a graph's inputs with its outputs."""


@dataclass(frozen=True)
class Graph:
    """An ONNX file, as its RNNs share it."""

    path: Path
    model: Any
    carried_from: dict[str, str] = field(default_factory=dict)
    """The output that is the next value of each input that is a state."""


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
