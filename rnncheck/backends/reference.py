"""What rows are held against: float64, float64 with perturbed values, and fp32 one step at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rnncheck.backends import cudnn
from rnncheck.backends.emulation import is_built_in, quick_loop
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.runner import Cotangent, Result, Runner
from rnncheck.cells.gated import torch_operator
from rnncheck.cells.inputs import LayerInputs, State, Tensors, cast, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN, Layer, Products, TorchForm
from rnncheck.cells.stack import Rollout, Step, checkpointed_loop, run_stack, unroll
from rnncheck.formats.modes import IEEE

_WINDOW, _FEWEST_WINDOWS = 32, 4

Loop = Callable[[State, State], tuple[Tensor, State]]
"""From a state and time-major sequences to the time-major outputs and the final state. It must not wait for
the GPU."""


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """The one stream for all calls, because torch 2.11 keeps a cuBLAS workspace for each that it sees."""
    return torch.cuda.Stream(device)


def replayed(loop: Loop, state: State, sequences: State) -> tuple[Tensor, State]:
    """The result of `loop`, from a CUDA graph of one window of steps that is replayed along the rest."""
    whole_windows = len(sequences[0]) // _WINDOW
    if whole_windows < _FEWEST_WINDOWS:
        return loop(state, sequences)
    state, window = (
        tuple(part.clone() for part in parts) for parts in (state, [s[:_WINDOW] for s in sequences])
    )
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loop(state, tuple(part[:1] for part in window))  # cuBLAS sets up a stream on first use.
        graph.capture_begin()
        try:
            y, final = loop(state, window)
            torch._foreach_copy_(state, final)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    outputs = []
    for start in range(0, whole_windows * _WINDOW, _WINDOW):
        torch._foreach_copy_(window, [sequence[start : start + _WINDOW] for sequence in sequences])
        graph.replay()
        outputs.append(y.clone())
    if len(sequences[0]) % _WINDOW:
        y, state = loop(state, tuple(sequence[whole_windows * _WINDOW :] for sequence in sequences))
        outputs.append(y)
    torch.cuda.current_stream().synchronize()  # Before the graph's memory is given back.
    return torch.cat(outputs), state


def _can_replay(layer: Layer, feed: LayerInputs) -> bool:
    """Whether this is a long forward pass on a GPU, of a built-in cell, whose step never waits for it."""
    is_long_forward = feed.steps >= _FEWEST_WINDOWS * _WINDOW and not torch.is_grad_enabled()
    return feed.x.is_cuda and is_long_forward and is_built_in(layer.recurrence) and feed.stored is None


def _unroll_replayed(step: Step, inputs: Tensors, feed: LayerInputs) -> tuple[Tensor, State]:
    def loop(state: State, sequences: State) -> tuple[Tensor, State]:
        batch_first = [sequence.transpose(0, 1) for sequence in sequences]
        resets = None if feed.resets is None else batch_first.pop()
        window = dict(zip(inputs, batch_first, strict=True))
        y, final = unroll(step, window, LayerInputs(window, state, resets))
        return y.transpose(0, 1), final

    sequences = [*inputs.values(), *([] if feed.resets is None else [feed.resets])]
    y, final = replayed(loop, feed.state, tuple(each.transpose(0, 1) for each in sequences))
    return y.transpose(0, 1).contiguous(), final


def untimed_loop(
    form: TorchForm, layer: Layer, feed: LayerInputs, products: Products = PLAIN
) -> tuple[Tensor, State]:
    """The step loop `form`, replayed where it can be: to launch its kernels takes longer than to run them."""
    if not _can_replay(layer, feed):
        is_quicker = layer.recurrence.is_linear and not (torch.is_grad_enabled() or feed.x.is_cuda)
        return (quick_loop if is_quicker else form)(layer, feed, products)
    recurrence, params = layer.recurrence, layer.params

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        return recurrence.step(params, now, state, products)

    return _unroll_replayed(step, recurrence.prepare(params, feed.inputs, products), feed)


_STATE_BIAS = -1 / 8
"""A state may be stored by truncation, whose errors add up. With the checks' margin, this covers that."""


def run_plainly(
    rollout: Rollout,
    network: Network,
    feed: LayerInputs,
    device: torch.device,
    cotangent: Cotangent | None = None,
    dtype: torch.dtype = torch.float32,
) -> Result:
    """One untimed call of `rollout`, with TF32 off."""
    request = Request(IEEE, IEEE, device, network, feed.batch, timed=False)
    return Runner(Implementation(rollout, dtype=dtype), request, network, feed).run(cotangent)


def reference(
    network: Network, feed: LayerInputs, device: torch.device, cotangent: Cotangent | None = None
) -> Result:
    """The truth: the recurrence's own step in float64."""
    # torch's own float64 RNN is over ten times quicker than a step loop on a GPU, and twice on a CPU. There
    # its backward through packed episodes takes a time that grows with T².
    is_quicker = device.type == "cuda" or cotangent is None
    step_loop = partial(run_stack, partial(untimed_loop, checkpointed_loop))
    rollout = cudnn.rollout if is_quicker and torch_operator(network.recurrence) else step_loop
    return run_plainly(rollout, network, feed, device, cotangent, torch.float64)


def perturbed_values(values: Tensor, unit: float, generator: torch.Generator, bias: float = 0.0) -> Tensor:
    """`values` in float64, each moved by up to one rounding of size `unit`, and by `bias` of those."""
    if not is_continuous(values):
        return values
    noise = torch.rand(values.shape, generator=generator, dtype=torch.float64, device=generator.device)
    return cast(values, torch.float64) * (1 + unit * (2 * noise.to(values.device) - (1 - bias)))


def _nudged_weights(network: Network, unit: float, generator: torch.Generator) -> Network:
    constants = network.recurrence.constants
    return network.with_weights(
        lambda name, w: w if name in constants else perturbed_values(w, unit, generator)
    )


def _nudged_inputs(feed: LayerInputs, unit: float, generator: torch.Generator) -> LayerInputs:
    return replace(
        feed, inputs={name: perturbed_values(x, unit, generator) for name, x in feed.inputs.items()}
    )


def perturbed_reference(network: Network, feed: LayerInputs, device: torch.device, unit: float) -> Result:
    """The reference with its weights nudged. With no weights in its products, its inputs are nudged too."""
    generator = torch.Generator().manual_seed(0)
    network = _nudged_weights(network, unit, generator)
    if not network.recurrence.product_weights:
        feed = _nudged_inputs(feed, unit, generator)
    return reference(network, feed, device)


def noisy_reference(
    network: Network,
    feed: LayerInputs,
    device: torch.device,
    unit: float,
    cotangent: Cotangent | None,
    seed: int,
) -> Result:
    """What rounding of size `unit` can do at most places: to the weights, the inputs, and every state."""
    generator = torch.Generator().manual_seed(seed)
    on_device = torch.Generator(device).manual_seed(seed + (1 << 32))

    def form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        def step(now: Tensors, state: State) -> tuple[Tensor, State]:
            y, state = layer.recurrence.step(layer.params, now, state)
            return y, tuple(perturbed_values(part, unit, on_device, _STATE_BIAS) for part in state)

        y, final = unroll(step, layer.recurrence.prepare(layer.params, feed.inputs), feed)
        return perturbed_values(y, unit, on_device), final

    network, feed = _nudged_weights(network, unit, generator), _nudged_inputs(feed, unit, generator)
    return run_plainly(partial(run_stack, form), network, feed, device, cotangent, torch.float64)


def _stepping_form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    recurrence, params = layer.recurrence, layer.params

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        prepared = recurrence.prepare(params, {name: values.contiguous() for name, values in now.items()})
        return recurrence.step(params, prepared, state)

    if _can_replay(layer, feed):
        return _unroll_replayed(step, feed.inputs, feed)
    return unroll(step, feed.inputs, feed, look_ahead=True)


def stepping(network: Network, feed: LayerInputs, device: torch.device) -> Result:
    """fp32, with every product taken one step at a time."""
    return run_plainly(partial(run_stack, _stepping_form), network, feed, device)
