"""The reader of what a network is fed: inputs, episode boundaries, states and padding."""

import os
import zipfile
from pathlib import Path

from rnncheck.cells.gated import LSTM
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Part
from rnncheck.config.model import LAYOUTS
from rnncheck.errors import unknown_name
from rnncheck.loaders import recording
from rnncheck.loaders.containers import Source, read
from rnncheck.loaders.contents import Contents
from rnncheck.loaders.onnx.network import GraphNetwork
from rnncheck.loaders.sequences import FeedReader, input_values, roles_of

_ANY_VECTOR = Part("x", (1,))


def is_recording(source: object) -> bool:
    """Whether `source` is a recording or the path of one. No array is read."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, recording.Recording)
    try:
        path = Path(os.path.expanduser(source))
        if not path.is_file():
            return False
        with zipfile.ZipFile(path) as archive:
            return f"{recording.MARKER}.npy" in archive.namelist()
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False  # Reading it will say what is wrong.


def input_width(source: Source) -> int:
    """The number of features in each step of the inputs."""
    contents = read(source)
    widths = {_width(feed) for feed in recording.feeds(contents).values()}
    if len(widths) != 1:
        raise contents.error("its RNNs have no one input size. Give it as --weights, with --module.")
    return widths.pop()


def _width(contents: Contents) -> int:
    # An LSTM's state has every name that the file could rightly hold, and no part of it is needed here.
    key = roles_of(contents, [_ANY_VECTOR], LSTM.state_names).inputs[0]
    return input_values(contents, key, _ANY_VECTOR).shape[2]


def load_feed(source: Source, network: Network, layout: str | None = None) -> LayerInputs:
    """The feed for `network` from a path, an array, a mapping of arrays or a recording."""
    if layout is not None and layout not in LAYOUTS:
        raise unknown_name("layout", layout, LAYOUTS)
    contents = read(source)
    if recording.is_recorded(contents):
        if layout == "time-major":
            raise contents.error("a recording is always batch-first. Leave the layout option out.")
        contents = recording.feeds(contents)[recording.name_for(contents, network.name)]
        layout = "batch-first"
    if isinstance(network, GraphNetwork):
        return network.feed(contents, layout)
    return FeedReader(contents, network, layout).feed()
