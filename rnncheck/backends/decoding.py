"""Decoding as a server does it: one call for each step, with the state stored in between."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.backends.protocol import Implementation, Request, Unsupported
from rnncheck.cells.inputs import LayerInputs, State, as_real, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.stack import Outputs, Rollout, restart
from rnncheck.formats.codecs import StateCodec, codec_of
from rnncheck.formats.modes import EAGER
from rnncheck.formats.rounding import round_trip


@dataclass(frozen=True)
class Storage:
    """Rounds states as storing them would. They keep their dtype."""

    codec: StateCodec
    generator: torch.Generator

    @classmethod
    def on(cls, device: torch.device, codec: StateCodec) -> "Storage":
        """Seeded once, so that every call draws new noise and a whole audit still repeats."""
        return cls(codec, torch.Generator(device).manual_seed(0))

    def __call__(self, state: State) -> State:
        if not self.codec.is_narrow:
            return state
        return tuple(self._rounded(part) if is_continuous(part) else part for part in state)

    def _rounded(self, part: Tensor) -> Tensor:
        values = round_trip(as_real(part).float().contiguous(), self.codec, -1, self.generator)
        return (torch.view_as_complex(values) if part.is_complex() else values).to(part.dtype)


def decode(rollout: Rollout, storage: Storage, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    """`rollout` never sees a reset: the state is replaced here, as a server starts a new request."""
    reset_steps = set() if feed.resets is None else set(feed.resets.any(0).nonzero()[:, 0].tolist())
    steps = zip(
        *(values.transpose(0, 1).contiguous().unsqueeze(2) for values in feed.inputs.values()), strict=True
    )
    outputs, state = Outputs(), storage(feed.state)
    for t, now in enumerate(steps):
        if feed.resets is not None and t in reset_steps:
            stored = storage(feed.stored.at(t)) if feed.stored else None
            state = restart(state, feed.resets[None, :, t], stored)
        y, final = rollout(network, LayerInputs(dict(zip(feed.inputs, now, strict=True)), state))
        state = storage(tuple(part.to(old.dtype) for part, old in zip(final, state, strict=True)))
        outputs.append(y[:, 0])
    return outputs.stacked(), state


def decoding(implementation: Implementation, request: Request, state_dtype: str) -> Implementation:
    """`implementation` called for one step at a time, with its state kept in `state_dtype`."""
    codec = codec_of(state_dtype)
    request.need_execution([EAGER.name], "a stored state is audited eagerly")
    if request.network.bidirectional:
        raise Unsupported("a bidirectional network cannot be run one step at a time")
    follows_the_mode = any(not part.keep_fp32 for part in request.recurrence.state)
    if follows_the_mode and implementation.dtype != torch.float32:
        raise Unsupported(f"in {request.mode.name} this backend rounds the state itself: use an fp32 mode")
    return replace(
        implementation,
        rollout=partial(decode, implementation.rollout, Storage.on(request.device, codec)),
        chunk=1,
        no_gradients="decoding from a stored state has no backward pass",
        takes_lengths=False,
        is_function=False,
        same_as=implementation.same_as and (implementation.same_as, codec),
    )
