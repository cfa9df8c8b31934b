"""Whether the first training pass reproduced collection, and if not, where and why.

Each step of training is matched with the collected step that had the same input, so the order, the batching
and the padding do not matter. A fault needs two kinds of evidence: the output differs by more than rounding,
and the step's start state, reset or predecessor is not the one that it had in collection.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rnncheck.policy.bias import Gap
from rnncheck.policy.heads import HeadGraph
from rnncheck.recorder.calls import Returned
from rnncheck.schema.report import Cause, Replay, Setting
from rnncheck.text import number, percent

_FP32, _TF32, _BF16 = 1e-4, 4e-3, 3e-2
"""The relative distances that rounding can account for, in an input or an output."""
_OTHER_STATE = 2e-2
"""A start state that is closer than this to the collected one may only have been stored in 16 bits."""
_MAX_PAIRS, _PAIRS_AT_ONCE, _MAX_WIDTH = 1 << 27, 1 << 20, 24
_SAMPLE = 64

Places = Mapping[int, tuple[int, int]]


def tolerance(*settings: Setting) -> float:
    """For the coarsest of these settings. The layers before the RNN may follow any of the flags."""
    if any(setting.mode == "bf16" or "bfloat16" in (setting.dtype, setting.autocast) for setting in settings):
        return _BF16
    exact = (
        setting.mode in ("ieee", "tf32x3", "fp16x3")
        and not setting.autocast
        and (setting.device == "cpu" or not (setting.matmul_tf32 or setting.cudnn_tf32))
        for setting in settings
    )
    return _FP32 if all(exact) else _TF32


@dataclass
class Logged:
    """One call, with what it takes to compare it with another."""

    number: int
    """Its number in the `CallJoiner`."""
    setting: Setting
    with_grad: bool
    x: np.ndarray
    y: np.ndarray
    lengths: np.ndarray
    begins: np.ndarray
    sketches: np.ndarray
    """For each episode that `begins`, a few fixed projections of its first state."""
    carried: np.ndarray
    """Bool [B]: the rows that start from the previous call's final state."""
    site: int
    """Which lines of the program led to the call."""
    used: Tensor | None = None
    """Bool [B, T], once a backward pass has come through: the outputs that the loss depends on."""

    @property
    def is_step(self) -> bool:
        return self.x.shape[1] == 1

    def watch(self, returned: Returned) -> None:
        """Has a backward pass fill in `used`, which tells training from collection and from padding."""
        (batch, steps), time_major = self.begins.shape, returned.time_major

        def of_outputs(used: Tensor) -> Tensor:
            if returned.packed:  # It has no padding, and an order of its own.
                return used.any().expand(batch, steps)
            return used.reshape(steps, batch).T if time_major else used.reshape(batch, steps)

        def of_state(used: Tensor) -> Tensor:
            return used.reshape(-1, batch).any(0)[:, None].expand(batch, steps)

        def note(arrange: Callable[[Tensor], Tensor], gradient: Tensor | None) -> None:
            if gradient is not None:
                used = arrange((gradient != 0).any(-1))
                self.used = used if self.used is None else self.used | used

        states = [(of_state, h) for h in returned.state[:1] if h is not returned.y]
        for arrange, tensor in [(of_outputs, returned.y), *states]:
            if tensor.requires_grad:
                tensor.register_hook(partial(note, arrange))


def _padding(x: np.ndarray) -> np.ndarray:
    """Bool [B, T]: the steps at the end of a row that hold zeros, or an input that a row ends in twice."""
    differs = (x != x[:, -1:]).any(-1)
    is_trailing = ~np.logical_or.accumulate(differs[:, ::-1], 1)[:, ::-1]
    fillers = {last.tobytes() for last in x[is_trailing[:, -2], -1]}
    return is_trailing & np.array([last.tobytes() in fillers or not last.any() for last in x[:, -1]])[:, None]


@dataclass(frozen=True)
class _Steps:
    """Every step of a phase, along the first axis."""

    x: np.ndarray
    y: np.ndarray
    state: np.ndarray
    """A sketch of the state before the step, where the call was given one."""
    starts: np.ndarray
    """Whether the state is zero or a stored one, and not the one that the previous step left."""
    previous: np.ndarray
    """The index of the step before, in the same row. -1 where there is none."""
    row: np.ndarray
    time: np.ndarray
    used: np.ndarray

    @classmethod
    def of(cls, calls: list[Logged]) -> "_Steps":
        parts, count = [], 0
        ends: dict[int, tuple[np.ndarray, int]] = {}
        """By batch size, the last step of each row so far, and the time after it."""
        has_gradients = any(call.used is not None and call.used.any() for call in calls)
        for call in calls:
            batch, steps = call.begins.shape
            index = count + np.arange(batch * steps).reshape(batch, steps)
            goes_on = batch in ends and (call.is_step or call.carried.any())
            before, began = ends[batch] if goes_on else (np.full(batch, -1), 0)
            state = np.zeros((batch, steps, call.sketches.shape[1]), np.float32)
            state[call.begins] = call.sketches
            starts = call.begins.copy()
            starts[:, 0] = ~(call.carried & goes_on)
            row, time = np.indices((batch, steps))
            used = time < call.lengths[:, None]
            if has_gradients and call.used is not None:
                used &= call.used.cpu().numpy()
            if steps > 1 and used.all():  # The loss may cover the padding too.
                used &= ~_padding(call.x)
            previous = np.column_stack([before, index[:, :-1]])
            parts.append((call.x, call.y, state, starts, previous, row, began + time, used))
            ends[batch], count = (index[:, -1], began + steps), count + batch * steps
        columns = zip(*parts, strict=True)
        return cls(*(np.concatenate([a.reshape(-1, *a.shape[2:]) for a in column]) for column in columns))

    def first(self, count: int) -> "_Steps":
        return _Steps(*(getattr(self, field.name)[:count] for field in fields(self)))

    @property
    def from_zero(self) -> np.ndarray:
        return self.starts & ~self.state.any(1)


def _size(values: np.ndarray) -> float:
    """The typical length of a step's vector."""
    return float(np.sqrt(np.square(values, dtype=np.float64).sum(1).mean())) or 1.0


def _distances(found: np.ndarray, known: np.ndarray, among: np.ndarray) -> np.ndarray:
    return np.linalg.norm(found.astype(np.float64) - known, axis=1) / _size(among)


def _narrowed(found: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both in few dimensions and in units of `known`'s size, with distances about kept."""
    width = known.shape[1]
    projection = np.eye(width)
    if width > _MAX_WIDTH:
        projection = np.random.default_rng(0).standard_normal((width, _MAX_WIDTH)) / np.sqrt(_MAX_WIDTH)
    projection /= _size(known)
    return found @ projection, known @ projection


def _all_distances(found: np.ndarray, known: np.ndarray) -> np.ndarray:
    squares = np.square(found).sum(1)[:, None] + np.square(known).sum(1) - 2 * found @ known.T
    return np.sqrt(squares.clip(0))


def _match(trained: _Steps, collected: _Steps, rounding: float) -> tuple[np.ndarray, ...]:
    """Each training step's collected step, whether no other input comes near it, and whether it is overused.

    Where inputs repeat, as discrete observations do, the step with the nearest output is taken. An input is
    overused if training has it far more often than collection did, as when only the last step still fits.
    """
    (x, known_x), (y, known_y) = _narrowed(trained.x, collected.x), _narrowed(trained.y, collected.y)
    matches, clear, groups, sizes, chunk = [], [], [], [], max(_PAIRS_AT_ONCE // len(known_x), 1)
    for start in range(0, len(x), chunk):
        apart = _all_distances(x[start : start + chunk], known_x)
        nearest = apart.min(1, keepdims=True)
        ties = apart <= np.minimum(nearest + rounding, 4 * nearest + _FP32)
        outputs_apart = _all_distances(y[start : start + chunk], known_y)
        matches.append(np.where(ties, outputs_apart, np.inf).argmin(1))
        clear.append(nearest[:, 0] < 0.3 * np.where(ties, np.inf, apart).min(1))
        groups.append(ties.argmax(1))
        sizes.append(ties.sum(1))
    group = np.concatenate(groups)
    overused = np.bincount(group, trained.used)[group] > 2 * np.concatenate(sizes) + 1
    return np.concatenate(matches), np.concatenate(clear), overused


def _has_repeats(x: np.ndarray, rounding: float) -> bool:
    """Whether many steps have the same input as another, as discrete observations do."""
    sample, known = _narrowed(x[:: len(x) // _SAMPLE + 1], x)
    return bool(((_all_distances(sample, known) <= rounding).sum(1) > 1).mean() > 0.5)


def _is_recomputed(x: np.ndarray, earlier: np.ndarray, rounding: float) -> bool:
    """Whether the inputs `x` are among `earlier`, in any order."""
    if _has_repeats(earlier, rounding):  # Then any inputs are among them, so it takes the same ones.
        gap = np.linalg.norm(x.mean(0, np.float64) - earlier[: len(x)].mean(0, np.float64))
        return len(earlier) / 2 < len(x) <= len(earlier) and bool(gap <= rounding / 10 * _size(earlier))
    sample, known = _narrowed(x[:: len(x) // _SAMPLE + 1], earlier)
    return bool((_all_distances(sample, known).min(1) <= rounding).mean() > 0.5)


def without_recomputation(steps: list[Logged]) -> list[Logged]:
    """`steps`, less those in which the program goes over its rollout again, as for values or old log-probs.

    They share any fault of the training pass. A new stage begins where no line that has run is to run again.
    """
    last = {call.site: n for n, call in enumerate(steps)}
    stages: list[list[Logged]] = []
    end = -1
    for n, call in enumerate(steps):
        if n > end:
            stages.append([])
        stages[-1].append(call)
        end = max(end, last[call.site])
    rounding = tolerance(*(stage[0].setting for stage in stages))
    kept: list[tuple[list[Logged], np.ndarray]] = []
    for stage in stages:
        x = np.concatenate([call.x[:, 0] for call in stage])
        if not any(len(calls) > 2 and _is_recomputed(x, earlier, rounding) for calls, earlier in kept):
            kept.append((stage, x))
    return [call for stage, _ in kept for call in stage]


class _Comparison:
    """A training pass beside its collection. The arrays here have one entry for each step of training."""

    def __init__(self, trained: _Steps, collected: _Steps, rounding: float) -> None:
        self.trained, self.collected, self.rounding = trained, collected, rounding
        self.match, self.clear, self.overused = _match(trained, collected, rounding)
        self._measure()

    def _measure(self) -> None:
        trained, collected = self.trained, self.collected
        self.input_gap = _distances(trained.x, collected.x[self.match], collected.x)
        self.gap = _distances(trained.y, collected.y[self.match], collected.y)
        self.state_gap = _distances(trained.state, collected.state[self.match], collected.state)

    def follow_back(self) -> None:
        """Matches each sequence's earlier steps by counting back from two clear ones in a row.

        A running normaliser changes the first steps most, and those are the ones that show the start state.
        """
        previous, came_after = self.trained.previous, self.collected.previous
        is_anchored = np.zeros(len(previous), bool)
        for step in np.flatnonzero(self.trained.used & (previous >= 0))[::-1]:
            before, expected = previous[step], came_after[self.match[step]]
            is_pair = self.clear[step] and self.clear[before] and self.match[before] == expected
            if expected >= 0 and (is_pair or is_anchored[step]):
                self.match[before], self.clear[before], is_anchored[before] = expected, True, True
        self._measure()

    def fault(self, known: np.ndarray, at_least: float) -> tuple[Cause, int, str] | None:
        """The cause, its first step and its words. `known` are the steps whose match is certain."""
        trained, collected, match = self.trained, self.collected, self.match
        differs = trained.used & known & (self.gap > self.rounding)
        continues = differs & ~trained.starts
        came_after, comes_after = collected.previous[match], match[trained.previous]
        other_predecessor = _distances(collected.x[comes_after], collected.x[came_after], collected.x) > _FP32
        restarts = collected.starts[match] & (came_after >= 0) & ~other_predecessor
        missed_reset = continues & (collected.from_zero[match] | restarts)
        is_misplaced = known[trained.previous] & (other_predecessor | (came_after < 0))
        disordered = continues & ~missed_reset & is_misplaced
        other_state = differs & trained.starts & (self.state_gap > _OTHER_STATE)
        faulty = np.flatnonzero(missed_reset | disordered | other_state)
        if len(faulty) <= at_least:
            return None
        if disordered.sum() > 0.25 * (trained.used & ~trained.starts).sum():
            places = np.column_stack([collected.time, collected.row])
            moves = places[match] - places[comes_after]
            _, counts = np.unique(moves[disordered], axis=0, return_counts=True)
            first = int(disordered.argmax())
            came = f"row {collected.row[comes_after[first]]}, step {collected.time[comes_after[first]]}"
            if counts.max() > 0.4 * counts.sum():
                return "swapped_axes", first, (
                    f"batch and time are swapped. Training feeds this step right after {came}. "
                    "Check each reshape between the buffer and the RNN"
                )  # fmt: skip
        first = int(faulty[collected.time[match[faulty]].argmin()])
        cause, words = self._cause(first, missed_reset[first], disordered[first])
        return cause, first, words

    def _cause(self, step: int, missed_reset: bool, disordered: bool) -> tuple[Cause, str]:
        trained, collected = self.trained, self.collected
        follows = collected.previous == self.match[step]
        if missed_reset and (trained.starts & follows[self.match]).any():
            return "reset", "training resets the state one step late. Reset before an episode's first step"
        if missed_reset:
            return "reset", "collection reset the state here, and training carries it on"
        if disordered:
            return "order", "training feeds it after another step than the one that it followed"
        if not trained.from_zero[step]:
            return "stale_state", (
                "training starts from a stale state, not the one that collection had here. "
                "Store a copy of the state before the step"
            )  # fmt: skip
        if collected.time[self.match[step]] and (collected.from_zero & follows).any():
            return "reset", "training resets the state one step early. Reset before an episode's first step"
        return "zero_state", (
            "training starts from a zero state, where collection had a state. Start from the stored one"
        )  # fmt: skip

    def sudden(self) -> np.ndarray:
        """The steps whose output differs, although their input and all that came before agree closely."""
        before = np.where(self.trained.starts, self.state_gap, self.gap[self.trained.previous])
        agrees = np.maximum(before, self.input_gap) < self.rounding / 100
        return np.flatnonzero(self.trained.used & agrees & (self.gap > 10 * self.rounding))

    def different(self, cause: Cause, step: int, words: str) -> Replay:
        row, time = (int(each[self.match[step]]) for each in (self.collected.row, self.collected.time))
        text = f"At step {time} of row {row} the output is off by {percent(self.gap[step])}: {words}."
        if _has_repeats(self.collected.x, _FP32):
            text += (
                " Your inputs repeat, so the step and the cause are uncertain: check the start state, the "
                "resets and the order of the axes."
            )
        return self.result("different", self.trained.used, cause=cause, text=text, step=time, row=row)

    def changed_inputs(self, changed: np.ndarray, were_matched: bool) -> Replay:
        used = self.trained.used
        size = f", by {number(float(np.median(self.input_gap[changed])))}" if were_matched else ""
        text = (
            f"The RNN's inputs changed in {percent(changed.sum() / used.sum())} of the steps{size}, as under "
            "a running normaliser, dropout or augmentation."
        )
        if were_matched:
            return self.result("different", used, cause="inputs", text=text)
        text += " Steps could not be matched, so the states and the resets were not checked."
        return self.result("different", used, cause="inputs", text=text, gap=None)

    def result(self, result: str, among: np.ndarray, **details: object) -> Replay:
        gap = float(np.sqrt(np.square(self.gap[among]).mean())) if among.any() else None
        return Replay.model_validate({"result": result, "steps": int(among.sum()), "gap": gap, **details})

    def ratio_spread(self, collection: list[Logged], head: HeadGraph, places: Places) -> float | None:
        """The spread of PPO's ratio, to first order, from both phases' own outputs under the exact head."""
        matched = self.trained.used & (self.clear | (self.input_gap <= self.rounding))
        replayed, is_replayed = self.collected.y.copy(), np.zeros(len(self.collected.y), bool)
        replayed[self.match[matched]], is_replayed[self.match[matched]] = self.trained.y[matched], True
        rows, steps = (int(last) + 1 for last in np.max(list(places.values()), 0))
        index, first = np.zeros((rows - 1 + head.batch, steps), int), 0
        for call in collection:
            if call.number in places:
                top, step = places[call.number]
                index[top : top + head.batch, step] = first + np.arange(head.batch)
            first += len(call.x)
        old, new = (head.distribution(torch.from_numpy(y[index]), 0) for y in (self.collected.y, replayed))
        decided = [index[top : top + head.batch, step] for top, step in head.places.tolist()]
        count = is_replayed[np.concatenate(decided)].sum()
        spread = float(Gap()(old, new).square().sum() / count) ** 0.5 if old and new and count else np.nan
        return spread if np.isfinite(spread) else None


def compare_phases(
    collection: list[Logged], training: list[Logged], is_whole: bool, head: HeadGraph | None, places: Places
) -> Replay | None:
    """How training compares with collection, or None if nothing finite can be compared.

    `is_whole` says that no collected step was left out. `places` says where `head` finds each call.
    """
    collected = _Steps.of(collection)
    trained = _Steps.of(training).first(max(_MAX_PAIRS // len(collected.x), 1))
    values = (collected.x, collected.y, collected.state, trained.x, trained.y, trained.state)
    if not (trained.used.any() and all(np.isfinite(each).all() for each in values)):
        return None
    rounding = tolerance(collection[-1].setting, training[0].setting)
    found = _Comparison(trained, collected, rounding)
    replay = _judged(found, is_whole)
    if head is not None and replay.gap is not None and not replay.is_fault:
        replay.ratio_spread = found.ratio_spread(collection, head, places)
    return replay


def _judged(found: _Comparison, is_whole: bool) -> Replay:
    """The finding: a fault of logic, or else changed inputs, dropout, rounding or no difference at all."""
    trained, collected, used = found.trained, found.collected, found.trained.used
    same_input = found.input_gap <= found.rounding
    inputs_agree = same_input[used].mean() > 0.4 or (not is_whole and same_input[used].any())
    if is_whole and found.overused[used].mean() > 0.25:
        same_input, inputs_agree = same_input & ~found.overused, False
    is_changed = not inputs_agree or (is_whole and same_input[used].mean() < 0.98)
    is_ambiguous = is_changed and any(_has_repeats(x, _FP32) for x in (collected.x, trained.x[used]))
    if inputs_agree and not is_ambiguous:
        can_follow, fault = True, found.fault(same_input, 0)
    else:  # A few matches may then be wrong, so most sequences must show the fault.
        found.follow_back()
        firsts = used & (trained.previous < 0)
        clear_share = min(found.clear[used].mean(), found.clear[firsts].sum() / max(firsts.sum(), 1))
        can_follow = not is_ambiguous and clear_share > 0.8
        fault = found.fault(found.clear, firsts.sum() / 2) if can_follow else None
    if fault:
        return found.different(*fault)
    if is_changed:
        return found.changed_inputs(used & ~same_input, can_follow)
    if len(sudden := found.sudden()):
        words = "the input and the state are the same. Look for dropout between the RNN's layers"
        return found.different("outputs", int(sudden[0]), words)
    among, blind = used & same_input, None
    if not (trained.starts & collected.state[found.match].any(1))[among].any():
        blind = "Every sequence began from zeros, so a lost start state cannot show: try --after 1."
    return found.result("rounding" if found.gap[among].any() else "same", among, text=blind)
