"""Decoding one text under many ways of storing the states, which share a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.backends.decoding import Storage
from rnncheck.errors import InputError
from rnncheck.formats.codecs import WIDE, StateCodec
from rnncheck.lm.cache import Prefilled, selected
from rnncheck.lm.model import Model, free_bytes

Trial = tuple[StateCodec, ...]
"""A codec for each recurrent layer."""
Tick = Callable[[int, int], None]
"""Is told the steps that are done, and those in all."""

_CACHE_COPIES = 6
"""How many times its cache a step holds, with the update's temporaries and attention's repeated heads."""
_BYTES_PER_LOGIT = 40
_LOGITS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Outcome:
    """A trial's next-token distributions, against those of an fp32 state."""

    kl: Tensor
    """[B, steps], in float64."""
    changed_tokens: float
    surprise: float
    """The mean negative log-likelihood of the text's next tokens. NaN if only one step was decoded."""


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference ‖ other) along the last axis, from log-probabilities. A NaN in either stays one."""
    terms = reference.exp() * (reference - other)
    return terms.masked_fill_(reference.isneginf(), 0.0).sum(-1).clamp_min(0)


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float64)  # In fp32, a KL below 1e-7 would be lost.


def _trials_at_once(prefilled: Prefilled) -> int:
    model = prefilled.model
    sequence = _CACHE_COPIES * prefilled.final_cache_bytes() + _BYTES_PER_LOGIT * model.vocabulary
    trial, there = sequence * len(prefilled.tokens), free_bytes(model.device)
    if 2 * trial > there:
        raise InputError(
            f"the caches do not fit in memory: they need about {2 * trial / 2**30:,.1f} GiB, and "
            f"{model.device} has {there / 2**30:,.1f} GiB to spare. Lower --batch or --steps."
        )
    return int(min(there / trial, 1 << 20)) - 1


class Decoder:
    """Runs trials on a prefilled model. Every batch has the fp32 state in it, so no logits are kept."""

    def __init__(
        self, prefilled: Prefilled, every: int, functions: Mapping[str, Callable[[Tensor], Tensor]]
    ) -> None:
        self.prefilled, self.every, self.functions = prefilled, every, functions
        self.reference = self.uniform(WIDE)
        self.outcomes: dict[Trial, Outcome] = {}
        self.hidden = torch.empty(0)
        """[B, steps, width]: what the output layer was fed with an fp32 state."""

    def uniform(self, codec: StateCodec) -> Trial:
        return (codec,) * len(self.prefilled.layers)

    def mixed(self, codec: StateCodec, layers: Sequence[str], others: StateCodec = WIDE) -> Trial:
        """`codec` in these layers alone."""
        return tuple(codec if layer in layers else others for layer in self.prefilled.layers)

    def state_bytes(self, trial: Trial) -> int | None:
        codecs = dict(zip(self.prefilled.layers, trial, strict=True))
        sizes = [codecs[s.layer].stored_bytes(s.shape, s.key_axis) for s in self.prefilled.states]
        return None if None in sizes else sum(filter(None, sizes))

    def run(self, trials: Iterable[Trial], tick: Tick) -> None:
        """Adds the trials' outcomes, in as few passes over the text as memory allows."""
        wanted = [trial for trial in dict.fromkeys(trials) if trial != self.reference]
        size, steps = _trials_at_once(self.prefilled), self.prefilled.steps
        starts = range(0, max(len(wanted), 1), size)
        for number, start in enumerate(starts):
            for step in self._decode([self.reference, *wanted[start : start + size]]):
                tick(number * steps + step, len(starts) * steps)

    def _storage(self, codec: StateCodec) -> Storage:
        device = self.prefilled.model.device
        if function := self.functions.get(codec.name):
            return Storage(codec, torch.Generator(device), function=function)
        return Storage.on(device, codec)

    def _decode(self, trials: list[Trial]) -> Iterable[int]:
        """One pass over the text, which yields after each step."""
        prefilled, model, tokens = self.prefilled, self.prefilled.model, self.prefilled.tokens
        batch, steps, device = len(tokens), prefilled.steps, model.device
        rows = torch.arange(len(trials) * batch, device=device).view(len(trials), batch)
        storages = {codec: self._storage(codec) for trial in trials for codec in trial if codec.is_narrow}
        stores = []
        for state in prefilled.states:
            codecs = [trial[prefilled.layers.index(state.layer)] for trial in trials]
            for codec in storages:
                if members := [n for n, each in enumerate(codecs) if each == codec]:
                    stores.append((state, storages[codec], rows[members].flatten()))

        sequences = rows.flatten() % batch
        cache = selected(prefilled.cache, sequences)
        kl = torch.empty(len(trials), batch, steps, dtype=torch.float64, device=device)
        changed, surprise = torch.zeros(2, len(trials), dtype=torch.float64, device=device)
        self.hidden = model.head.weight.new_empty(batch, steps, model.width)
        for step, position in enumerate(range(prefilled.prompt_tokens, tokens.shape[1])):
            for state, storage, own in stores if step % self.every == 0 else ():
                values = state.of(cache)
                values[own] = storage.read_back(values[own], state.key_axis)
            call = model(tokens[sequences, position, None], cache, position)
            cache, self.hidden[:, step] = call.cache, call.hidden[:batch, 0]

            found = _log_probabilities(call.logits).view(len(trials), batch, -1)
            kl[..., step] = divergence(found[0], found)
            likeliest = found.argmax(-1)
            changed += (likeliest != likeliest[0]).sum(1)
            if step + 1 < steps:
                following = tokens[:, position + 1, None].expand(len(trials), batch, 1)
                surprise -= found.gather(-1, following).sum((1, 2))
            yield step + 1

        shares, means = (changed / (batch * steps)).tolist(), (surprise / (batch * (steps - 1))).tolist()
        self.outcomes |= dict(zip(trials, map(Outcome, kl.cpu(), shares, means), strict=True))


def in_one_call(model: Model, tokens: Tensor, prompt_tokens: int) -> Tensor:
    """[B, steps, width]: what the output layer is fed when each sequence goes through the model whole."""
    return torch.cat([model(row[None]).hidden[:, prompt_tokens:] for row in tokens])


def kl_between(first: Model, first_hidden: Tensor, second: Model, second_hidden: Tensor) -> Tensor:
    """[B, steps]: the KL between two runs, from what their output layers were fed."""
    block = max(1, _LOGITS_AT_ONCE // first.vocabulary)
    pairs = zip(*(hidden.flatten(0, 1).split(block) for hidden in (first_hidden, second_hidden)), strict=True)
    kl = [
        divergence(_log_probabilities(first.logits_of(a)), _log_probabilities(second.logits_of(b)))
        for a, b in pairs
    ]
    return torch.cat(kl).view(first_hidden.shape[:2]).cpu()
