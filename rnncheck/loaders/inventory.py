"""What `rnncheck inspect` lists."""

import os
from typing import Any

from rnncheck.cells.network import Network
from rnncheck.errors import InputError
from rnncheck.loaders import recording
from rnncheck.loaders.checkpoint import Found, find_rnns, network_of, nothing_found
from rnncheck.loaders.containers import read
from rnncheck.loaders.contents import Contents, Unusable
from rnncheck.loaders.head import Linear, find_linears, is_hidden, log_std_of
from rnncheck.loaders.inputs import feed_of
from rnncheck.loaders.linear_inputs import linear_feeds, network_for
from rnncheck.loaders.onnx.network import GraphNetwork
from rnncheck.policy.names import is_value_head

SCHEMA_VERSION = 1


def inventory(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Every RNN in a file, and every linear layer that is as wide as the output of one."""
    contents = read(path)
    weights = recording.weights(contents)
    rnns = [_rnn(contents, weights, rnn) for rnn in find_rnns(weights, not recording.is_recorded(contents))]
    if recording.is_recorded(contents):
        rnns += [_linear(contents, network_for(feed, name)) for name, feed in linear_feeds(contents).items()]
    if not rnns:
        raise contents.error(nothing_found(weights))
    widths = {(rnn["projection"] or rnn["hidden"]) * rnn["directions"] for rnn in rnns if not rnn["refused"]}
    layers = [layer for layer in find_linears(weights) if layer.inputs in widths and not is_hidden(layer)]
    return {
        "schema_version": SCHEMA_VERSION,
        "file": contents.origin,
        "recording": recording.is_recorded(contents),
        "rnns": rnns,
        "graph_inputs": _graph_inputs(contents),
        "heads": [_head(weights, layer) for layer in layers],
    }


def _graph_inputs(contents: Contents) -> list[dict[str, Any]]:
    """What `--inputs` may hold for an ONNX file."""
    for defined in contents.defined:
        if isinstance(defined.network, GraphNetwork):
            from rnncheck.loaders.onnx.capture import described_inputs

            return described_inputs(defined.network.model)
    return []


def _linear(contents: Contents, network: Network) -> dict[str, Any]:
    """A recorded layer that has no weights."""
    recurrence, feed = network.recurrence, feed_of(contents, network, None)
    return dict.fromkeys(("bias", "dtype", "projection", "refused")) | {
        "name": network.name,
        "cell": recurrence.name,
        "input_size": sum(part.size for part in recurrence.inputs),
        "hidden": recurrence.width,
        "layers": 1,
        "directions": 1,
        "batch": feed.batch,
        "steps": feed.steps,
        "resets": 0 if feed.resets is None else int(feed.resets.sum()),
    }


def _rnn(contents: Contents, weights: Contents, rnn: Found) -> dict[str, Any]:
    fields = ("name", "cell", "input_size", "hidden", "layers", "directions", "bias", "dtype", "projection")
    entry = {name: getattr(rnn, name) for name in (*fields, "refused")} | dict.fromkeys(
        ("batch", "steps", "resets")
    )
    if rnn.refused:
        return entry
    try:
        network = network_of(weights, rnn)
        if traits := recording.traits(contents, rnn.name):
            entry["cell"] = traits.given_to(network).recurrence.name
        if recording.is_recorded(contents):
            feed = feed_of(contents, network, None)
            resets = 0 if feed.resets is None else int(feed.resets.sum())
            entry |= {"batch": feed.batch, "steps": feed.steps, "resets": resets}
    except InputError as error:
        entry["refused"] = str(error).removeprefix(f"{contents.origin}: ").removesuffix(".")
    return entry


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
