"""The CPU runtimes: torch's own RNN and ONNX Runtime's, in floats and in dynamic int8."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from rnncheck.backends import cudnn
from rnncheck.backends.protocol import Implementation, Request, Unsupported, with_one_mode
from rnncheck.cells.gated import (
    GRU,
    LSTM,
    QUANTISED_LSTM,
    RUNTIME_DOMAIN,
    Gates,
    Operator,
    plain_cell,
    to_gru,
)
from rnncheck.cells.inputs import LayerInputs, State, from_torch, to_torch
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer, Products
from rnncheck.cells.stack import Rollout, between_resets, in_calls, loop, run_stack
from rnncheck.errors import summary
from rnncheck.formats.modes import EAGER, EXACT, QUANTISED, Arithmetic, Quantiser
from rnncheck.formats.rounding import StoredInt8, quantise_weight
from rnncheck.loaders.onnx.network import INSTALL, GraphNetwork, open_session

_COPIES = "ran on the CPU, and its time includes copies from and to the GPU: --device cpu leaves them out"
_SATURATES = "this CPU has no VNNI, so its int8 sums can overflow"

Packer = Callable[[tuple[Layer, ...]], Any]
"""A function that puts layers' weights into a runtime's own form."""


def _cached(pack: Packer) -> Packer:
    """`pack`, called once for as long as the layers' weights live, so that no timed call pays for it."""
    known = WeakIdKeyDictionary()

    def packed(layers: tuple[Layer, ...]) -> Any:
        by_count = known.setdefault(layers[0].params["weight_ih"], {})
        if len(layers) not in by_count:
            by_count[len(layers)] = pack(layers)
        return by_count[len(layers)]

    return packed


def frame_by_frame(call: Rollout, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    return in_calls(call, network, feed, range(feed.steps))


def _plain_form(framewise: bool, layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    """The runtime's calls in plain torch. Their ends matter, since a call's inputs share one int8 scale."""
    call: Rollout = partial(run_stack, partial(loop, products=products))
    return between_resets(partial(frame_by_frame, call) if framewise else call, Network((layer,)), feed)


def _from_the_gpu(call: Rollout, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    y, final = call(network, LayerInputs({"x": feed.x.cpu()}, tuple(part.cpu() for part in feed.state)))
    return y.to(feed.x.device), tuple(part.to(feed.x.device) for part in final)


def int8_arithmetic(call: Rollout, cell: Gates, quantiser: Quantiser) -> Arithmetic:
    """A runtime's int8 on this CPU. The largest terms that there can be show whether its sums saturate."""
    size, rows = 8, 8 * len(cell.gates)
    zeros = torch.zeros(rows, size), torch.zeros(rows), torch.zeros(rows)
    layer = cell.layer(torch.full((rows, size), 0.25 / size), *zeros)
    network = Network((layer,))
    feed = LayerInputs({"x": torch.ones(1, 1, size)}, network.initial_state(1))
    is_right = torch.allclose(call(network, feed)[0], loop(layer, feed)[0], rtol=0.1)
    return replace(QUANTISED, quantiser=replace(quantiser, saturates=not is_right))


def check_request(request: Request) -> None:
    mode = request.mode
    request.need_execution([EAGER.name], "a runtime's RNN is one opaque call")
    if mode.allows_tf32 or mode.kernel.products > 1:
        raise Unsupported(f"{mode.name} is a GPU's, and this backend runs on the CPU")


def on_the_cpu(
    request: Request,
    call: Rollout,
    arithmetic: Arithmetic,
    *,
    notes: tuple[str, ...] = (),
    no_gradients: str | None = None,
    framewise: bool = False,
) -> Implementation:
    """The implementation of a runtime whose `call` ignores a feed's resets."""
    if arithmetic.quantiser and arithmetic.quantiser.saturates:
        notes += (_SATURATES,)
    if framewise:
        call = partial(frame_by_frame, call)
    if request.on_gpu:
        call, notes = partial(_from_the_gpu, call), (*notes, _COPIES)
    found = Implementation(
        partial(between_resets, call),
        request.arithmetic(arithmetic, arithmetic),
        request.dtype,
        notes=notes,
        form=partial(_plain_form, framewise),
        chunk=None,
        tensor_cores=False,
        no_gradients=no_gradients,
    )
    return with_one_mode(found, request)


# The data leaves a bit spare, because without VNNI two 8-bit products can overflow their 16-bit sum.
TORCH_QUANTISER = Quantiser(weight_levels=127.5, data_bits=7, by_reciprocal=True)
_FULL_RANGE = replace(TORCH_QUANTISER, data_bits=8)


def _float_call(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    if network.weights()[0].is_cuda:
        network = network.with_weights(lambda _, weight: weight.cpu())
    # torch's operators are the same on either device. With no resets, nothing is packed.
    return cudnn.rollout(network, LayerInputs(feed.inputs, feed.state))


class _Witness(TorchDispatchMode):
    """A dispatch mode that notes whether oneDNN's RNN ran."""

    saw_onednn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_onednn |= func.overloadpacket is torch.ops.aten.mkldnn_rnn_layer
        return func(*args, **(kwargs or {}))


def _in_floats(request: Request) -> Implementation:
    """torch's float RNN. One step of the first layer shows whether it has a oneDNN kernel here."""
    cpu, network = torch.device("cpu"), request.network.first_layer()
    feed = LayerInputs({"x": torch.ones(1, 1, network.recurrence.inputs[0].size)}, network.initial_state(1))
    with _Witness() as witness, torch.no_grad():
        _float_call(network.placed(cpu, request.dtype), network.place(feed, cpu, request.dtype))
    notes = () if witness.saw_onednn else ("torch ran its own step loop, since it has no oneDNN kernel here",)
    found = on_the_cpu(request, _float_call, request.mode.library, notes=notes)
    return replace(found, stepwise=not witness.saw_onednn)


def _packed_product(layer: Layer, side: str, stored: StoredInt8) -> Any:
    integers = quantise_weight(layer.params[f"weight_{side}"], TORCH_QUANTISER, stored)
    values, scale, zero_point = integers.values, integers.scale.double(), integers.zero_point.long()
    if not (values.any() or zero_point.any()):  # Any scale will do for zeros, and qnnpack refuses a tiny one.
        scale = torch.ones_like(scale)
    with warnings.catch_warnings(action="ignore"):  # Newer releases call quantised tensors deprecated.
        if len(scale) == 1:
            weight = torch._make_per_tensor_quantized_tensor(values, float(scale), int(zero_point))
        else:
            weight = torch._make_per_channel_quantized_tensor(values, scale, zero_point, 0)
    return torch.ops.quantized.linear_prepack(weight, layer.params[f"bias_{side}"].detach().cpu().clone())


def _pack(stored: StoredInt8, layers: tuple[Layer, ...]) -> list[Any]:
    """Each layer as a cell's operator takes it after the state, or as a module's takes it in `params`."""
    packed = []
    for layer in layers:
        products = [_packed_product(layer, side, stored) for side in ("ih", "hh")]
        biases = [layer.params[name].detach().cpu().clone() for name in ("bias_ih", "bias_hh")]
        if stored.stepwise:
            packed.append([*products, *biases])
        else:
            make = torch.ops.quantized.make_quantized_cell_params_dynamic
            packed.append(make(*products, *biases, not stored.full_range))
    return packed


def _module_call(kind: str, packer: Packer, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    state = to_torch(tuple(part.contiguous() for part in feed.state))
    options = (True, network.depth, 0.0, False, network.bidirectional, True)
    y, *final = getattr(torch.ops.aten, f"quantized_{kind}")(feed.x, state, packer(network.layers), *options)
    return y, tuple(final)


def _cell_call(kind: str, packer: Packer, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    operator = getattr(torch.ops.quantized, f"quantized_{kind}_cell_dynamic")
    state = to_torch(tuple(part[0] for part in feed.state))
    final = from_torch(operator(feed.x[:, 0], state, *packer(network.layers)[0]))
    return final[0][:, None], tuple(part[None] for part in final)


def _in_int8(request: Request, cell: Gates) -> Implementation:
    stored = request.network.stored_int8
    if not (stored.stepwise or plain_cell(request.recurrence)):
        raise Unsupported("torch has int8 only for nn.GRU, and for nn.LSTM with no projection")
    if "bias_ih" not in request.network.layers[0].params:
        raise Unsupported("torch has no int8 for an RNN without biases")
    kind, packer = cell.torch_mode.lower(), _cached(partial(_pack, stored))
    call = partial(_cell_call if stored.stepwise else _module_call, kind, packer)
    # qnnpack, which is ARM's engine, ignores `reduce_range`.
    full_range = stored.full_range or torch.backends.quantized.engine == "qnnpack"
    try:
        arithmetic = int8_arithmetic(call, cell, _FULL_RANGE if full_range else TORCH_QUANTISER)
    except (AttributeError, RuntimeError) as error:
        raise Unsupported(f"this torch has no dynamic quantisation ({summary(error)})") from error
    return on_the_cpu(
        request, call, arithmetic, no_gradients="int8 has no backward pass", framewise=stored.stepwise
    )


def torch_cpu(request: Request) -> Implementation:
    if (cell := request.recurrence.binding(Gates)) is None:
        raise Unsupported("torch has a CPU RNN only for its own GRU, LSTM and RNN")
    check_request(request)
    return _in_int8(request, cell) if request.mode.is_quantised else _in_floats(request)


ONNX_QUANTISER = Quantiser(weight_levels=127, data_bits=8)

_OPSET, _IR_VERSION = 14, 7
_MATRICES = {"W": "weight_ih", "R": "weight_hh"}


def _stacked(operator: Operator, directions: list[Tensor]) -> np.ndarray:
    return torch.stack([operator.to_onnx(rows.detach().cpu()) for rows in directions]).numpy()


def _float_weights(operator: Operator, layers: tuple[Layer, ...]) -> dict[str, np.ndarray]:
    def stacked(name: str) -> np.ndarray:
        return _stacked(operator, [layer.params[name] for layer in layers])

    weights = {name: stacked(parameter) for name, parameter in _MATRICES.items()}
    if "bias_ih" in layers[0].params:
        weights["B"] = np.concatenate([stacked("bias_ih"), stacked("bias_hh")], 1)
    return weights


def _int8_weights(operator: Operator, layers: tuple[Layer, ...], stored: StoredInt8) -> dict[str, np.ndarray]:
    """As `quantize_dynamic` lays them out: transposed, with a scale for each direction or for each row."""
    weights: dict[str, np.ndarray] = {}
    for name, parameter in _MATRICES.items():
        each = [quantise_weight(layer.params[parameter], ONNX_QUANTISER, stored) for layer in layers]
        values = _stacked(operator, [integers.values for integers in each]).transpose(0, 2, 1)
        scale = _stacked(operator, [integers.scale for integers in each])
        zero_point = _stacked(operator, [integers.zero_point for integers in each])
        if scale.shape[1] == 1:
            scale, zero_point = scale[:, 0], zero_point[:, 0]
        if zero_point.any():  # Only unsigned weights may have one.
            values, zero_point = ((part.astype(int) + 128).astype(np.uint8) for part in (values, zero_point))
        weights |= {name: values, f"{name}_scale": scale, f"{name}_zero_point": zero_point}
    return weights


def _session(operator: Operator, stored: StoredInt8 | None, layers: tuple[Layer, ...]) -> Any:
    """A session for one layer in its one or two directions. With `stored`, in int8."""
    from onnx import TensorProto, helper, numpy_helper

    recurrence, resets_first = layers[0].recurrence, operator.resets_first
    attributes: dict[str, Any] = {
        "hidden_size": recurrence.output.size,
        "direction": "forward" if len(layers) == 1 else "bidirectional",
        "activations": operator.activations * len(layers),
    }
    if operator.cell is GRU:
        attributes["linear_before_reset"] = int(not resets_first)
    weights = _float_weights(operator, tuple(map(to_gru, layers)) if resets_first else layers)
    starts = [part.name for part in recurrence.state]
    inputs = ["x", "W", "R", "B" if "B" in weights else "", "", *starts]
    outputs = ["y", *(f"final_{name}" for name in starts)]
    if stored is None:
        node = helper.make_node(operator.name, inputs, outputs, **attributes)
    else:
        weights |= _int8_weights(operator, layers, stored)
        inputs += ["", "W_scale", "W_zero_point", "R_scale", "R_zero_point"]
        node = helper.make_node(QUANTISED_LSTM, inputs, outputs, domain=RUNTIME_DOMAIN, **attributes)

    def floats(names: list[str]) -> list[Any]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]

    initializers = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph([node], "layer", floats(["x", *starts]), floats(outputs), initializers)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
    return open_session(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION))


def _onnx_call(sessions: Packer, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    x, finals = feed.x.numpy(force=True).swapaxes(0, 1), []
    state = {
        part.name: values.numpy(force=True)
        for part, values in zip(network.recurrence.state, feed.state, strict=True)
    }
    for first in range(0, len(network.layers), network.directions):
        own = slice(first, first + network.directions)
        given = {"x": x} | {name: values[own] for name, values in state.items()}
        y, *final = sessions(network.layers[own]).run(None, given)
        x = y.swapaxes(1, 2).reshape(feed.steps, feed.batch, -1)  # From [T, directions, B, H].
        finals.append(final)
    final_state = tuple(torch.from_numpy(np.concatenate(parts)) for parts in zip(*finals, strict=True))
    return torch.from_numpy(x.swapaxes(0, 1)), final_state


def onnx_runtime(request: Request) -> Implementation:
    mode = request.mode
    if (operator := request.recurrence.binding(Operator)) is None:
        raise Unsupported("ONNX has operators only for a GRU, an LSTM with no projection and an Elman RNN")
    check_request(request)
    if mode.is_16_bit:
        raise Unsupported(f"ONNX Runtime has no {mode.name} RNN on the CPU")
    if mode.is_quantised and operator.cell is not LSTM:
        raise Unsupported(f"ONNX Runtime has int8 only for an LSTM, and leaves {operator.name} nodes in fp32")
    try:
        import_module("onnx"), import_module("onnxruntime")
    except ImportError as error:
        raise Unsupported(f"needs ONNX Runtime: {INSTALL} ({summary(error)})") from error
    # The row runs a graph of its own, which must not stand in for a file that cannot run.
    if isinstance(request.network, GraphNetwork) and (failure := request.network.runtime_failure()):
        raise Unsupported(f"ONNX Runtime cannot run this file ({failure}): choose other --backends")
    stored = request.network.stored_int8 if mode.is_quantised else None
    call = partial(_onnx_call, _cached(partial(_session, operator, stored)))
    arithmetic = int8_arithmetic(call, LSTM, ONNX_QUANTISER) if mode.is_quantised else EXACT
    return on_the_cpu(request, call, arithmetic, no_gradients="ONNX Runtime has no backward pass")
