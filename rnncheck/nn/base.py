"""The base of our modules: torch's calling conventions, and the choice of how a call runs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from rnncheck.cells.gated import BY_TORCH_MODE, PARAMETERS, Gated, torch_operator
from rnncheck.cells.inputs import LayerInputs, State, from_torch, to_torch
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import Form, run_layers
from rnncheck.errors import InputError
from rnncheck.formats.flags import has_tf32
from rnncheck.formats.modes import float_mode_name
from rnncheck.nn.forms import invariant_form, loop_form, masked_form, onnx_nodes, torch_form, without_autocast

OWN_ATTRIBUTES = ("precision", "batch_invariant", "_recurrences", "_weight_names")
"""The attributes that torch's modules lack."""

_HAS_TRITON = find_spec("triton") is not None
if _HAS_TRITON:
    from rnncheck.kernels.layer import kernel_form, run_time_major, takes_stack


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    return has_tf32(device)


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return _HAS_TRITON and _has_tensor_cores(device)


def _is_exported_to_onnx() -> bool:
    return (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export()


def _runs_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and _has_kernels(device) and not _is_exported_to_onnx()


def _is_transformed() -> bool:
    """Whether the call is under a transform that can follow a loop, but not torch's RNN operators."""
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _swapped(tensor: Tensor, wanted: bool) -> Tensor:
    return tensor.transpose(0, 1) if wanted else tensor


def _laid_out_as_torchs(y: Tensor, batch_first: bool) -> Tensor:
    """Outputs [T, B, H] with torch's strides, which are time-major even with `batch_first`."""
    _, batch, width = y.shape
    if y.stride() != (batch * width, width, 1):
        y = y.clone(memory_format=torch.contiguous_format)
    return _swapped(y, batch_first)


def renamed(function: Any, name: str) -> Callable[..., Any]:
    """A copy of `function` under another name. TorchScript knows a method by its function's name."""
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    copy.__annotations__ = function.__annotations__
    return copy


class Recurrent(torch.nn.Module):
    """The part of our layers and cells that chooses and runs the arithmetic. It goes before torch's class."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    dropout: float
    bidirectional: bool
    _by_torch: Callable[..., tuple[Tensor, State]]

    def __init__(
        self, *args: Any, precision: str = "auto", batch_invariant: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "proj_size", 0):
            raise NotImplementedError("rnncheck.nn.LSTM has no projections. Use torch.nn.LSTM for proj_size.")
        self._configure(precision, batch_invariant)

    def _configure(self, precision: str, batch_invariant: bool) -> None:
        self.precision = float_mode_name(precision, "precision")
        self.batch_invariant = bool(batch_invariant)
        cell, directions = BY_TORCH_MODE[self.mode], 2 if self.bidirectional else 1
        sizes = [self.input_size] + [directions * self.hidden_size] * (self.num_layers - 1)
        self._recurrences = [Gated(cell, size, self.hidden_size) for size in sizes for _ in range(directions)]
        self._weight_names = vars(self).get("_all_weights") or [list(PARAMETERS[: 4 if self.bias else 2])]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_recurrences"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._configure(state["precision"], state.get("batch_invariant", False))

    def extra_repr(self) -> str:
        invariance = ", batch_invariant=True" if self.batch_invariant else ""
        return f"{super().extra_repr()}, precision={self.precision!r}{invariance}"

    def _state(self, hx: Any, x: Tensor, *axes: int) -> State:
        """The initial state, whose parts must have these axes before that of the hidden units."""
        parts, shape = len(self._recurrences[0].state), (*axes, self.hidden_size)
        if hx is None:
            return (x.new_zeros(shape),) * parts
        state = from_torch(hx)
        if len(state) != parts or state[0].shape != shape or state[-1].shape != shape:
            wanted = "a tensor" if parts == 1 else "a pair (h, c) of tensors"
            found = ", ".join([str(tuple(part.shape)) for part in state])
            raise InputError(f"hx must be {wanted} of shape {shape}, but holds {found}.")
        return state

    def _run_batch(
        self, x: Tensor, batch_first: bool, state: State, resets: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, State]:
        """The output and the final state. x and the output follow `batch_first`, and the flags are [B, T]."""
        if x.shape[1 if batch_first else 0] == 0:
            raise InputError(f"x must have at least one step, but has shape {tuple(x.shape)}.")
        if resets is None and mask is None and self._runs_torchs(x):
            return self._by_torch((x,), state, batch_first)
        weights, dtype, working = self._weights(x)
        x, state = _as(x, working), tuple([_as(part, working) for part in state])
        dropout, directions = self.dropout if self.training else 0.0, 2 if self.bidirectional else 1
        if (
            mask is None
            and _runs_kernels(x.device, working)
            and (len(weights) == 1 or takes_stack(x, self.hidden_size, directions, self.batch_invariant))
        ):
            y, final = run_time_major(
                self._recurrences[0].name,
                _swapped(x, batch_first),
                [weight for own in weights for weight in own],
                state,
                resets,
                None,
                mode=self.precision,
                projection=self.precision,
                batch_invariant=self.batch_invariant,
                layers=self.num_layers,
                directions=directions,
                dropout=dropout,
            )
            return _swapped(_as(y, dtype), batch_first), tuple([_as(part, dtype) for part in final])
        pairs = zip(self._recurrences, weights, strict=True)
        layers = tuple([Layer(cell, dict(zip(PARAMETERS, own, strict=False))) for cell, own in pairs])
        form = self._form(x.device, working)
        if mask is not None:
            form = partial(masked_form, form, mask, layers[1::2] if self.bidirectional else ())
        feed = LayerInputs({"x": _swapped(x, not batch_first)}, state, resets)
        y, final = run_layers(form, layers, self.bidirectional, feed, dropout)
        y = _laid_out_as_torchs(y.transpose(0, 1), batch_first)
        return _as(y, dtype), tuple([_as(part, dtype) for part in final])

    def _weights(self, x: Tensor) -> tuple[list[list[Tensor]], torch.dtype, torch.dtype]:
        """The weights by layer and direction, if x fits them. Then their dtype, and the one to work in."""
        weights = [[getattr(self, name) for name in names] for names in self._weight_names]
        dtype = weights[0][0].dtype
        if not torch.jit.is_tracing() and x.shape[-1] != self.input_size:
            raise InputError(f"x must have {self.input_size} features, but has {x.shape[-1]}.")
        if x.dtype != dtype and not torch.is_autocast_enabled(x.device.type):
            raise InputError(f"x is {x.dtype}, but the weights are {dtype}.")
        if self.batch_invariant and dtype != torch.float32:
            raise InputError(
                f"batch_invariant needs float32 weights, but these are {dtype}. For 16-bit arithmetic, "
                "keep them in float32 and set precision."
            )
        if dtype in (torch.float32, torch.float64):
            return weights, dtype, dtype
        working = torch.promote_types(dtype, torch.float32)
        return [[_as(weight, working) for weight in own] for own in weights], dtype, working

    def _form(self, device: torch.device, working: torch.dtype) -> Form:
        if _runs_kernels(device, working):
            mode = self.precision
            return partial(kernel_form, mode=mode, projection=mode, batch_invariant=self.batch_invariant)
        if _is_exported_to_onnx():
            return loop_form
        if self.batch_invariant:
            return invariant_form
        must_loop = torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed()
        return torch_form if device.type == "cpu" and not must_loop else loop_form

    def _runs_torchs(self, x: Tensor) -> bool:
        """Whether a call that needs nothing of ours goes to torch's own operator as a whole."""
        if x.is_cpu and not (self.batch_invariant or _has_kernels(x.device) or _is_transformed()):
            return True
        return _is_exported_to_onnx()


class Layers(Recurrent):
    """The calling conventions of `torch.nn.GRU` and `LSTM`, with resets and masks."""

    __overloads__ = {"forward": ["forward_scripted"]}  # noqa: RUF012
    """The method that TorchScript compiles in place of `forward`."""
    bias: bool
    batch_first: bool
    _flat_weights: list[Tensor]

    def _configure(self, precision: str, batch_invariant: bool) -> None:
        super()._configure(precision, batch_invariant)
        _let_dynamo_trace_our_layers()

    def flatten_parameters(self) -> None:
        """Does nothing: only cuDNN needs the weights in one buffer."""

    def _run(
        self, input: Any, x: Any, hx: Any, resets: Tensor | None, mask: Tensor | None, unused: tuple[Any, ...]
    ) -> tuple[Any, State]:
        # torch's older ONNX exporter passes the default of every argument by position.
        if unused and any(argument is not None for argument in unused):
            raise TypeError("give resets and mask by name")
        if (input is None) == (x is None):
            raise TypeError("give the sequence once: by position, as input=, or as x=")
        x = input if x is None else x
        if isinstance(x, PackedSequence):
            if resets is not None or mask is not None:
                raise InputError("a PackedSequence cannot have resets or a mask. Pass a padded tensor.")
            return self._run_packed(x, hx)
        if x.dim() not in (2, 3):
            raise InputError(f"x must have 2 or 3 axes, but has shape {tuple(x.shape)}.")
        if resets is not None and mask is not None:
            raise InputError("resets cannot be combined with a mask.")
        resets, mask = self._flags("resets", resets, x), self._flags("mask", mask, x)
        if x.dim() == 2:
            state = tuple(part[:, None] for part in self._state(hx, x, len(self._recurrences)))
            y, final = self._run_batch(x[:, None], False, state, resets, mask)
            return y[:, 0], tuple(part[:, 0] for part in final)
        state = self._state(hx, x, len(self._recurrences), x.shape[0 if self.batch_first else 1])
        return self._run_batch(x, self.batch_first, state, resets, mask)

    def _flags(self, name: str, flags: Any, x: Tensor) -> Tensor | None:
        """The resets or the mask as bool [B, T]."""
        if flags is None:
            return None
        if not isinstance(flags, Tensor) or flags.shape != x.shape[:-1]:
            found = f"has shape {tuple(flags.shape)}" if isinstance(flags, Tensor) else "is not a tensor"
            raise InputError(
                f"{name} must be a tensor of shape {tuple(x.shape[:-1])}, like x without its last axis, "
                f"but {found}."
            )
        if flags.device != x.device:
            raise InputError(f"{name} is on {flags.device}, but x is on {x.device}.")
        flags = _as(flags, torch.bool)
        return flags[None] if x.dim() == 2 else _swapped(flags, not self.batch_first)

    def _run_packed(self, packed: PackedSequence, hx: Any) -> tuple[PackedSequence, State]:
        state = self._state(hx, packed.data, len(self._recurrences), int(packed.batch_sizes[0]))
        if packed.sorted_indices is not None:
            state = tuple(part[:, packed.sorted_indices] for part in state)
        if self._runs_torchs(packed.data):
            data, final = self._by_torch((packed.data, packed.batch_sizes), state)
        else:
            # Without its indices the batch stays sorted by length, and so packs again in the same order.
            x, lengths = pad_packed_sequence(PackedSequence(packed.data, packed.batch_sizes))
            mask = torch.arange(len(x)) < lengths[:, None]
            y, final = self._run_batch(x, False, state, None, mask.to(x.device))
            data = pack_padded_sequence(y, lengths).data
        if packed.unsorted_indices is not None:
            final = tuple(part[:, packed.unsorted_indices] for part in final)
        return PackedSequence(data, *packed[1:]), final

    def _by_torch(self, sequence: tuple[Tensor, ...], state: State, *layout: bool) -> tuple[Tensor, State]:
        """A call of torch's operator, on x and its `batch_first`, or on packed data and its batch sizes."""
        x, *batch_sizes = sequence
        weights, dtype, working = self._weights(x)
        x, state = _as(x, working), tuple([_as(part, working) for part in state])
        if not batch_sizes and torch.compiler.is_exporting() and _is_exported_to_onnx():
            y, final = onnx_nodes(self, weights, _swapped(x, *layout), state)
            y = _swapped(y, *layout)
        else:
            operator, flat = torch_operator(self._recurrences[0]), [w for own in weights for w in own]
            options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional, *layout)
            with without_autocast(x.device):
                results = operator(x, *batch_sizes, to_torch(state), flat, *options)
            y, final = results[0], results[1:]
        return _as(y, dtype), tuple([_as(part, dtype) for part in final])

    def _run_scripted(self, x: Tensor, state: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
        """A call of torch's operator, in the Python that TorchScript can compile."""
        batch_axis, is_batched = 0 if self.batch_first else 1, x.dim() == 3
        if not is_batched:
            x = x.unsqueeze(batch_axis)
        if state is None:
            count = self.num_layers * (2 if self.bidirectional else 1)
            state = [x.new_zeros(count, x.size(batch_axis), self.hidden_size)] * 2
        elif not is_batched:
            state = [part.unsqueeze(1) for part in state]
        options = (
            self.bias,
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
            self.batch_first,
        )
        if self.mode == "LSTM":
            y, h, c = torch.lstm(x, state, self._flat_weights, *options)
            final = [h, c]
        else:
            y, h = torch.gru(x, state[0], self._flat_weights, *options)
            final = [h]
        return (y, final) if is_batched else (y.squeeze(batch_axis), [part.squeeze(1) for part in final])


class Cell(Recurrent):
    """The calling convention of `torch.nn.GRUCell` and `LSTMCell`: one step of one layer."""

    num_layers, dropout, bidirectional = 1, 0.0, False

    def _step(self, x: Tensor, hx: Any) -> Any:
        if x.dim() not in (1, 2):
            raise InputError(f"x must have 1 or 2 axes, but has shape {tuple(x.shape)}.")
        new_axes = (None,) * (3 - x.dim())
        state = tuple([part[new_axes] for part in self._state(hx, x, *x.shape[:-1])])
        _, final = self._run_batch(x[new_axes], False, state, None, None)
        return to_torch(tuple([part[(0,) * len(new_axes)] for part in final]))

    def _by_torch(self, sequence: tuple[Tensor, ...], state: State, *layout: bool) -> tuple[Tensor, State]:
        """A call of torch's operator for a cell, whose bits are not those of its operator for a layer."""
        (weights,), dtype, working = self._weights(sequence[0])
        x, *parts = [_as(tensor[0], working) for tensor in (*sequence, *state)]
        with without_autocast(x.device):
            new = getattr(torch, f"{self.mode.lower()}_cell")(x, to_torch(tuple(parts)), *weights)
        final = tuple([_as(part, dtype)[None] for part in from_torch(new)])
        return final[0], final


@cache
def _let_dynamo_trace_our_layers() -> None:
    """Exempts our layers, and no others, from torch.compile's refusal of every instance of GRU and LSTM.

    The refusal is an `isinstance` test. Its only switch, `allow_rnn`, would change how torch's own compile.
    """
    from torch._dynamo.variables.builder import VariableBuilder

    wrap_module = VariableBuilder.wrap_module

    def wrap(builder: VariableBuilder, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(allow_rnn=True) if isinstance(module, Layers) else nullcontext():
            return wrap_module(builder, module, *args, **kwargs)

    VariableBuilder.wrap_module = wrap  # type: ignore[assignment, method-assign]
