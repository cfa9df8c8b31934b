"""The list of a file's RNNs and heads that `rnncheck inspect` shows."""

import os
from typing import Any

from rnncheck.errors import InputError
from rnncheck.loaders import recording
from rnncheck.loaders.checkpoint import find_rnns, nothing_found
from rnncheck.loaders.containers import read
from rnncheck.loaders.contents import Contents, DiscoveredRNN, Unusable
from rnncheck.loaders.head import Linear, find_linears, is_hidden, log_std_of
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.linear_inputs import linear_feeds, network_for
from rnncheck.loaders.onnx.network import GraphNetwork
from rnncheck.policy.heads import is_value_head

SCHEMA_VERSION = 1
_RNN_FIELDS = (
    *("name", "cell", "input_size", "hidden", "layers", "directions", "bias", "dtype", "projection"),
    *("refused", "batch", "steps", "resets"),
)


def inventory(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Every RNN in a file, and every linear layer that is as wide as the output of one."""
    contents = read(path)
    weights = recording.weights(contents)
    rnns = find_rnns(contents)
    if recording.is_recorded(contents):
        for name, feed in linear_feeds(contents).items():
            rnns.append(DiscoveredRNN(name, network_for(feed, name)))
    if not rnns:
        raise nothing_found(contents)
    networks = [rnn.network for rnn in rnns if rnn.network]
    has_nodes = any(isinstance(network, GraphNetwork) and network.sites for network in networks)
    widths = {network.output_size for network in networks}
    layers = [layer for layer in find_linears(weights) if layer.inputs in widths and not is_hidden(layer)]
    return {
        "schema_version": SCHEMA_VERSION,
        "file": contents.origin,
        "recording": recording.is_recorded(contents),
        "rnns": [_rnn(contents, rnn) for rnn in rnns],
        "graph_inputs": contents.graph.described_inputs() if has_nodes else [],
        "heads": [_head(weights, layer) for layer in layers],
    }


def _rnn(contents: Contents, rnn: DiscoveredRNN) -> dict[str, Any]:
    entry = dict.fromkeys(_RNN_FIELDS) | {"name": rnn.name, "dtype": rnn.dtype, "refused": rnn.refused}
    if (network := rnn.network) is None:
        return entry
    recurrence, params = network.recurrence, network.layers[0].params
    entry |= {
        "cell": recurrence.name,
        "input_size": sum(part.size for part in recurrence.inputs),
        "hidden": recurrence.width,
        "layers": network.depth,
        "directions": network.directions,
        "bias": "bias_ih" in params if params else None,
        "projection": recurrence.sizes.get("projection"),
    }
    if not recording.is_recorded(contents):
        return entry
    try:
        feed = load_feed(contents, network)
    except InputError as error:
        return entry | {"refused": contents.cause_of(error)}
    resets = 0 if feed.resets is None else int(feed.resets.sum())
    return entry | {"batch": feed.batch, "steps": feed.steps, "resets": resets}


def _head(weights: Contents, layer: Linear) -> dict[str, Any]:
    distribution, refused = "categorical" if layer.outputs > 1 else "bernoulli", None
    try:
        if log_std_of(weights, layer) is not None:
            distribution = "gaussian"
        elif is_value_head(layer.name, layer.outputs):
            distribution = "value"
    except Unusable as reason:
        refused = str(reason)
    return {
        "name": layer.name,
        "inputs": layer.inputs,
        "outputs": layer.outputs,
        "distribution": None if refused else distribution,
        "refused": refused,
    }
