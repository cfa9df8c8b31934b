"""Decoding as a server does it: one call for each step, with the state stored in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.backends.protocol import Implementation, Request, Unsupported
from rnncheck.cells.inputs import LayerInputs, State, as_real, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Part
from rnncheck.cells.stack import Outputs, Rollout, restart
from rnncheck.errors import InputError, summary
from rnncheck.formats.codecs import StateCodec, codec_of
from rnncheck.formats.modes import EAGER
from rnncheck.formats.rounding import round_trip


@dataclass(frozen=True)
class Storage:
    """A codec on a device. It gives states back as storing them would leave them, in their own dtype."""

    codec: StateCodec
    generator: torch.Generator
    every: int = 1
    """The steps from one store to the next. In between, the state stays as it was computed."""
    function: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def on(cls, device: torch.device, codec: StateCodec, every: int = 1) -> "Storage":
        """Seeded once, so that every call draws new noise and a whole audit still repeats."""
        function = catalog.load_users(codec.name, "state dtype") if codec.is_function else None
        return cls(codec, torch.Generator(device).manual_seed(0), every, function)

    def read_back(self, state: Tensor, key_axis: int) -> Tensor:
        """One fp32 state [B, ...] after a store and a load."""
        if self.function is None:
            return round_trip(state, self.codec, key_axis, self.generator)
        try:
            stored = self.function(state.clone())
        except Exception as error:
            raise InputError(f"the state dtype {self.codec.name} raised {summary(error)}") from error
        if not (isinstance(stored, Tensor) and stored.is_floating_point() and stored.shape == state.shape):
            raise InputError(
                f"the state dtype {self.codec.name} must return the state as it is read back: "
                f"a floating-point tensor of the shape that it is given, here {list(state.shape)}."
            )
        return stored.to(state)

    def __call__(self, parts: Sequence[Part], state: State) -> State:
        """A feed's state after a store and a load. Counters and parts that must stay wide do not change."""
        if not self.codec.is_narrow:
            return state
        return tuple(
            self._stored(part, values) if part.narrowable and is_continuous(values) else values
            for part, values in zip(parts, state, strict=True)
        )

    def _stored(self, part: Part, values: Tensor) -> Tensor:
        real = as_real(values).float().contiguous()
        # Layers join the batch, and the halves of complex numbers join the last axis.
        rows = real.view(values.shape[0] * values.shape[1], *part.shape[:-1], -1)
        real = self.read_back(rows, part.key_axis).reshape(real.shape)
        return (torch.view_as_complex(real) if values.is_complex() else real).to(values.dtype)


def _stores(feed: LayerInputs, every: int) -> Tensor:
    """Bool [T + 1, B]: whether a row's state is stored before each step, and after the last.

    A prefill keeps its state to itself. The first store follows it, and the count of steps starts there.
    """
    in_prefill = torch.zeros(feed.steps, feed.batch, dtype=torch.bool)
    if feed.prefill is not None:
        in_prefill = feed.prefill.T.cpu()
    boundaries = torch.arange(feed.steps + 1)[:, None]
    after_prefill = torch.cat([torch.zeros_like(in_prefill[:1]), in_prefill])
    decoded = boundaries - (boundaries * after_prefill).cummax(0).values
    is_due = (decoded % every == 0) | (boundaries == feed.steps)  # The next call loads what this one leaves.
    return is_due & ~torch.cat([in_prefill, in_prefill[-1:]])


def decode(rollout: Rollout, storage: Storage, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    """`rollout` never sees a reset: the state is replaced here, as a server starts a new request."""
    parts, stores = network.recurrence.state, _stores(feed, storage.every)
    counts = stores.sum(1).tolist()

    def kept(state: State, boundary: int) -> State:
        if not counts[boundary]:
            return state
        stored = storage(parts, state)
        if counts[boundary] == feed.batch:
            return stored
        return restart(state, stores[None, boundary].to(feed.x.device), stored)

    reset_steps = set() if feed.resets is None else set(feed.resets.any(0).nonzero()[:, 0].tolist())
    steps = zip(
        *(values.transpose(0, 1).contiguous().unsqueeze(2) for values in feed.inputs.values()), strict=True
    )
    outputs, state = Outputs(), kept(feed.state, 0)
    for t, now in enumerate(steps):
        if feed.resets is not None and t in reset_steps:
            stored = kept(feed.stored.at(t), t) if feed.stored else None
            state = restart(state, feed.resets[None, :, t], stored)
        y, final = rollout(network, LayerInputs(dict(zip(feed.inputs, now, strict=True)), state))
        state = kept(tuple(part.to(old.dtype) for part, old in zip(final, state, strict=True)), t + 1)
        outputs.append(y[:, 0])
    return outputs.stacked(), state


def step_by_step(implementation: Implementation, storage: Storage) -> Implementation:
    """`implementation` called for one step at a time, with its state kept in `storage`."""
    return replace(
        implementation,
        rollout=partial(decode, implementation.rollout, storage),
        chunk=1,
        no_gradients="decoding from a stored state has no backward pass",
        takes_lengths=False,
        is_function=False,
        same_as=implementation.same_as and (implementation.same_as, storage.codec),
    )


def decoding(implementation: Implementation, request: Request, state_dtype: str) -> Implementation:
    """`step_by_step` with a state dtype. Raises `Unsupported` for a request that cannot have one."""
    request.need_execution([EAGER.name], "a stored state is audited eagerly")
    if request.network.bidirectional:
        raise Unsupported("a bidirectional network cannot be run one step at a time")
    follows_the_mode = any(not part.keep_fp32 for part in request.recurrence.state)
    if follows_the_mode and implementation.dtype != torch.float32:
        raise Unsupported(f"in {request.mode.name} this backend rounds the state itself: use an fp32 mode")
    return step_by_step(
        implementation, Storage.on(request.device, codec_of(state_dtype), request.state_every)
    )
