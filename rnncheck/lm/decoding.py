"""Decoding one text under many ways of storing the recurrent states that a model's cache holds."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rnncheck.audit.preparation import device_bytes, host_bytes
from rnncheck.audit.run import Progress
from rnncheck.backends.decoding import Storage
from rnncheck.errors import InputError
from rnncheck.formats.codecs import WIDE, StateCodec
from rnncheck.lm.model import Model

Trial = tuple[StateCodec, ...]
"""A codec for each recurrent layer."""
_Path = tuple[Any, ...]
"""The attributes, keys and indices that lead from a cache to one of its tensors."""

_OTHER_CACHES = re.compile("key|value|conv")
_DISTURBANCE = 1e4
_MOVED = 1e-4
"""A relative change that no rounding in fp32 causes."""
_CACHE_COPIES = 6
"""How many times its cache a step holds, with the update's temporaries and attention's repeated heads."""
_BYTES_PER_LOGIT = 40
_LOGITS_AT_ONCE = 1 << 23


# The states in a cache.


def _children(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else vars(value)


def _tensors(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    is_cache_or_layer = not path or (len(path) == 2 and path[0] == "layers")
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, list | tuple | dict) or (is_cache_or_layer and hasattr(value, "__dict__")):
        for key, child in _children(value).items():
            yield from _tensors(child, (*path, key))


def _is_recurrent(path: _Path, tensor: Tensor) -> bool:
    """Whether it is named so in transformers' own cache, or is a matrix for each head in any other."""
    if path[0] == "layers":
        return path[2] == "recurrent_states"
    return len(path) > 1 and tensor.ndim == 4 and not _OTHER_CACHES.search(path[0])


@dataclass(frozen=True)
class CachedState:
    """One recurrent state's place in a cache."""

    path: _Path
    shape: tuple[int, ...]
    """For one sequence."""
    key_axis: int

    @property
    def layer(self) -> str:
        return str(self.path[1])

    def of(self, cache: Any) -> Tensor:
        return reduce(lambda value, key: _children(value)[key], self.path, cache)


def _find_states(model: Model, cache: Any) -> list[CachedState]:
    """In the order of the layers."""
    # State-space layers keep their keys last. Linear attention keeps [heads, keys, values].
    ssm_sizes = {getattr(module, "ssm_state_size", None) for module in model.module.modules()}
    states = [
        CachedState(
            path, tuple(state.shape[1:]), -1 if state.ndim < 4 or state.shape[-1] in ssm_sizes else -2
        )
        for path, state in _tensors(cache)
        if _is_recurrent(path, state)
    ]
    if states:
        return states
    is_recurrent = any(re.search("recurrent|rwkv", type(m).__name__, re.I) for m in model.module.modules())
    if is_recurrent or cache is None or not hasattr(cache, "layers"):
        raise InputError(
            f"{model.family} returns no cache with a recurrent state in it. If it has one, it keeps that "
            "elsewhere, where it cannot be stored in another format."
        )
    raise InputError(
        f"{model.family} has no recurrent layer: its cache holds only what attention and convolutions keep."
    )


def _selected(cache: Any, rows: Tensor) -> Any:
    """A copy of `cache` with these of its sequences, which may repeat."""
    outside = {}
    for path, tensor in _tensors(cache):
        if path[0] != "layers" and tensor.ndim > 1:
            batch_axis = tensor.ndim - 2 if path == ("position_ids",) else 0  # Positions may have 3 axes.
            outside[id(tensor)] = tensor.index_select(batch_axis, rows)
    chosen = copy.deepcopy(cache, outside)
    for layer in getattr(chosen, "layers", ()):
        layer.reorder_cache(rows)
    return chosen


def _moved(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float().nan_to_num(neginf=0), expected.float().nan_to_num(neginf=0)
    return bool((found - expected).abs().max() > _MOVED * expected.abs().max())


@dataclass(frozen=True)
class Reach:
    """Whether a model goes on from the states in its cache. If not, a KL of zero would be false."""

    unreached: list[str]
    """The layers whose cached state moves neither their next state nor the logits."""
    failure: str | None
    """Why nothing can be measured, if no state is carried on or none reaches the logits."""


@dataclass(frozen=True)
class Prefilled:
    """A model after the prompt. Its cache is only ever copied."""

    model: Model
    tokens: Tensor
    prompt_tokens: int
    cache: Any
    states: list[CachedState]

    @classmethod
    def of(cls, model: Model, tokens: Tensor, prompt_tokens: int) -> "Prefilled":
        call = model(tokens[:, :prompt_tokens])
        states = _find_states(model, call.cache)
        if call.logits.isnan().any():
            raise InputError(
                f"the logits of {model.family} are not finite after the prompt, with an fp32 state."
            )
        if narrow := {state.of(call.cache).dtype for state in states} - {torch.float32}:
            raise InputError(f"{model.family} keeps its state in {narrow.pop()} here. Leave --dtype out.")
        return cls(model, tokens, prompt_tokens, call.cache, states)

    @property
    def steps(self) -> int:
        return self.tokens.shape[1] - self.prompt_tokens

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(state.layer for state in self.states))

    def reach(self) -> Reach:
        """One step in which each row but the first has a gross change to one of its states."""
        rows = self.tokens.new_zeros(1 + len(self.states))
        cache, generator = _selected(self.cache, rows), torch.Generator(rows.device).manual_seed(0)
        for row, state in enumerate(self.states, 1):
            values = state.of(cache)[row]
            values += (
                _DISTURBANCE * values.abs().max() * torch.empty_like(values).normal_(generator=generator)
            )
        # Not simply the next token: a padding token's embedding may be zero, and so read nothing.
        known = self.tokens.unique()
        token = known[self.model.module.get_input_embeddings().weight[known].norm(dim=-1).argmax()]
        call = self.model(token.repeat(len(rows), 1), cache, self.prompt_tokens)

        carried, read = set(), set()
        for row, state in enumerate(self.states, 1):
            before, after = state.of(self.cache), state.of(call.cache)
            if _moved(after[0], before[0]) and _moved(after[row], after[0]):
                carried.add(state.layer)
            if _moved(call.logits[row], call.logits[0]):
                read.add(state.layer)
        effect = "is not carried from step to step" if read else "does not change its logits"
        failure = (
            None if read and carried else f"what {self.model.family} caches as a recurrent state {effect}"
        )
        return Reach([layer for layer in self.layers if layer not in read | carried], failure)


def sampled(model: Model, shape: torch.Size, seed: int, progress: Progress) -> Tensor:
    """Text that the model writes at a temperature of 1, after its opening token or else a random one."""
    generator = torch.Generator(model.device).manual_seed(seed)
    tokens = torch.randint(model.vocabulary, shape, generator=generator, device=model.device)
    opening = getattr(model.module.config, "bos_token_id", None)
    if opening is not None and 0 <= opening < model.vocabulary:
        tokens[:, 0] = opening
    cache = None
    for step in range(1, shape[1]):
        progress(step, shape[1], "sampling")
        call = model(tokens[:, step - 1 : step], cache, step - 1)
        if step == 1:
            _find_states(model, call.cache)  # So that a model with none is refused at once.
        # The Gumbel trick. Unlike `multinomial`, it leaves a NaN for the measurement to report.
        noise = torch.empty_like(call.logits).exponential_(generator=generator).log()
        tokens[:, step], cache = (call.logits - noise).argmax(-1), call.cache
    return tokens


# Trials, which share a batch.


@dataclass(frozen=True)
class Outcome:
    """A trial's next-token distributions, against those of an fp32 state."""

    kl: Tensor
    """[B, steps], in float64."""
    changed_tokens: float
    surprise: float
    """The mean negative log-likelihood of the text's next tokens. NaN if only one step was decoded."""


def _divergence(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference ‖ other) along the last axis, from log-probabilities. A NaN in either stays one."""
    terms = reference.exp() * (reference - other)
    return terms.masked_fill_(reference.isneginf(), 0.0).sum(-1).clamp_min(0)


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float64)  # In fp32, a KL below 1e-7 would be lost.


def _trials_at_once(prefilled: Prefilled) -> int:
    """How many trials fit in memory beside the reference. On a CPU, half of the machine's is taken."""
    model, batch = prefilled.model, len(prefilled.tokens)
    sizes = {path: tensor.nbytes for path, tensor in _tensors(prefilled.cache)}
    attention = sum(size for path, size in sizes.items() if path[-1] in ("keys", "values"))
    at_the_end = sum(sizes.values()) + attention * prefilled.steps / prefilled.prompt_tokens
    trial = _CACHE_COPIES * at_the_end + _BYTES_PER_LOGIT * model.vocabulary * batch
    there = device_bytes(model.device) if model.device.type == "cuda" else host_bytes() / 2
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

    def run(self, trials: Iterable[Trial], progress: Progress, label: str) -> None:
        """Adds the trials' outcomes, in as few passes over the text as memory allows."""
        wanted = [trial for trial in dict.fromkeys(trials) if trial != self.reference]
        size, steps = _trials_at_once(self.prefilled), self.prefilled.steps
        starts = range(0, max(len(wanted), 1), size)
        for number, start in enumerate(starts):
            for step in self._decode([self.reference, *wanted[start : start + size]]):
                progress(number * steps + step, len(starts) * steps, label)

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
                    # A user's function may scale by the whole tensor, so it gets one trial at a time.
                    groups = rows[members] if codec.is_function else [rows[members].flatten()]
                    stores += [(state, storages[codec], own) for own in groups]

        sequences = rows.flatten() % batch
        cache = _selected(prefilled.cache, sequences)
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
            kl[..., step] = _divergence(found[0], found)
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
        _divergence(_log_probabilities(first.logits_of(a)), _log_probabilities(second.logits_of(b)))
        for a, b in pairs
    ]
    return torch.cat(kl).view(first_hidden.shape[:2]).cpu()
