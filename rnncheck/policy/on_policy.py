"""Whether the log-probs recomputed before PPO's first update differ from the collected ones by a bug."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from rnncheck.errors import InputError, summary
from rnncheck.formats.modes import BF16, FLOAT_MODES, MODES, float_mode_name

Kind = Literal["rounding", "unclear", "bug"]

# bf16 autocast over a whole policy gave a spread of 6.6e-3 and a worst of 0.089; swapped axes gave 3.6e-2.
_ROUNDING_SPREAD = 2e-2
_WORST_OVER_SPREAD = 25
_FP32_SPREAD = 1e-4
_FP32_GAP, _LONE_GAP = 1e-5, 5e-2
_IN_DOUBT = 0.1
_BF16_STEP = 2.0**-7
_USUAL_BUGS = "swapped batch and time axes, a stale state, missed resets, dropout, or weights already updated"
_RUN = "`rnncheck run` says which it is."
_SETTLE = "To be sure, collect and train once in fp32 with TF32 off: rounding then falls below 1e-4."


@dataclass(frozen=True)
class OnPolicy:
    """How far PPO's ratio is from 1. `str()` says what that looks like, and what to do."""

    ratio_spread: float
    """The root mean square of (ratio - 1). NaN if any log-prob is not finite."""
    ratio_worst: float
    """The largest distance of the ratio from 1. NaN likewise."""
    looks_like: Kind
    reason: str

    def __str__(self) -> str:
        return f"ratio spread {self.ratio_spread:.1e}, worst {self.ratio_worst:.1e}: {self.reason}"


def on_policy(collected: Tensor, recomputed: Tensor, mode: str | None = None) -> OnPolicy:
    """Compare the log-probs of the same actions, from collection and from training before any update.

    Both have one value for each step, in any one shape. Keep the time axis, as in [T, B] or [B, T], and a
    stale state is recognised even where it is as small as rounding. The judgement rests on the size and the
    pattern of the gap, so a bug that is as small and as even as bf16's rounding passes for rounding.
    To rule that out, give as `mode` the coarsest arithmetic of either side, such as "fp32" or "tf32".
    """
    limit = _ROUNDING_SPREAD if mode is None else _rounding_spread(mode)
    old, new = _log_probs(collected, "collected"), _log_probs(recomputed, "recomputed")
    if old.shape != new.shape:
        raise InputError(
            f"collected has shape {tuple(old.shape)}, but recomputed has {tuple(new.shape)}. "
            "Pass the log-probs of the same steps, laid out alike."
        )
    for name, values in (("collected", old), ("recomputed", new)):
        if broken := int((~values.isfinite()).sum()):
            reason = f"this is a bug. {broken} of the {values.numel()} {name} log-probs are NaN or infinite."
            return OnPolicy(math.nan, math.nan, "bug", reason)
    distance = (new - old).expm1().abs()
    spread, worst = _rms(distance), float(distance.max())
    return OnPolicy(spread, worst, *_judge(old, new, spread, worst, limit))


def _rounding_spread(mode: str) -> float:
    """The largest spread that rounding in this mode accounts for."""
    name = float_mode_name(mode)
    if name not in MODES:
        raise InputError(f"{name!r} is a preset. Give the mode that ran: {', '.join(FLOAT_MODES)}.")
    _, bits = MODES[name].kernel.seen_as
    return max(_ROUNDING_SPREAD * 2.0 ** (BF16.bits - bits), _FP32_SPREAD)


def _log_probs(given: Any, name: str) -> Tensor:
    try:
        values = torch.as_tensor(given).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor of log-probs ({summary(error)}).") from error
    if not values.is_floating_point():
        raise InputError(f"{name} must hold log-probs, but its dtype is {values.dtype}.")
    if not values.numel():
        raise InputError(f"{name} is empty.")
    return values.double()


def _judge(old: Tensor, new: Tensor, spread: float, worst: float, limit: float) -> tuple[Kind, str]:
    """`limit` is the spread that the arithmetic's rounding accounts for."""

    def within(most: float) -> bool:
        return spread <= most and worst <= _WORST_OVER_SPREAD * most

    if within(_FP32_SPREAD):
        return "rounding", "this looks like rounding. Collection and training agree closely."
    axis = _axis_that_starts_apart(old, new)
    if axis is not None:
        return "bug", (
            f"this looks like a bug. The gap is largest at the start of axis {axis} and then fades, as when "
            "training starts from a stale or zeroed state. Start from the state stored before the first step."
        )
    storage = max(_storage_error(old), _storage_error(new))
    if spread > storage and _barely_related(old, new):
        return "bug", (
            "this looks like a bug. The gap is a large part of how much the log-probs vary at all. "
            f"Look for {_USUAL_BUGS}."
        )
    narrow_error = _narrow_gaussian_error(old) * limit / _ROUNDING_SPREAD
    if limit < _ROUNDING_SPREAD and not within(max(limit, storage, narrow_error)):
        return "bug", (
            "this is too large for rounding in that mode. The RNN's inputs may have changed since "
            f"collection, as under a running normaliser. If not, look for {_USUAL_BUGS}. {_RUN}"
        )
    if worst > _LONE_GAP and not storage and within(_ROUNDING_SPREAD) and _mostly_agree(old, new):
        return "unclear", (
            "this may be a bug. Most steps agree to fp32's accuracy and a few are far off, as after a missed "
            f"reset. Rounding does that only if both sides run in 16 bits. {_SETTLE}"
        )
    if within(max(_ROUNDING_SPREAD, storage)):
        return "rounding", (
            "this looks like rounding in TF32 or 16 bits. If both sides run in plain fp32, it is too large "
            "for that, and the RNN's inputs may have changed, as under a running normaliser: give `mode`. "
            "Rounding can still cost reward if it is biased: see bias_spread in an audit."
        )
    if within(_narrow_gaussian_error(old)):
        return "unclear", (
            "this may be rounding or a bug. It is large, but the policy's density is narrow, which "
            f"magnifies rounding. {_SETTLE}"
        )
    return "bug", f"this looks like a bug, as rounding is rarely so large. Look for {_USUAL_BUGS}. {_SETTLE}"


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _axis_that_starts_apart(old: Tensor, new: Tensor) -> int | None:
    """The axis along which the gap fades. A layer forgets a wrong initial state, but rounding goes on."""
    gap = (new - old).abs()
    # An action that was certain hides any error, so a policy that grows sure would seem to fade too.
    telling = old.abs() > _IN_DOUBT
    for axis, length in enumerate(old.shape):
        if length < 16:
            continue
        gaps, counted = gap.movedim(axis, 0), telling.movedim(axis, 0)
        first, second, late = (gaps[part][counted[part]] for part in (0, 1, slice(length // 2, None)))
        if min(len(first), len(second)) < 4 or len(late) < 16:
            continue
        background = _rms(late)
        if first.median() > max(10 * background, 1e-3) and second.median() > 3 * background:
            return axis
    return None


def _mostly_agree(old: Tensor, new: Tensor) -> bool:
    """Whether most steps agree, of those whose action was in doubt: a certain one hides any error."""
    gaps = (new - old).abs()[old.abs() > _IN_DOUBT]
    return len(gaps) >= 16 and bool(gaps.median() < _FP32_GAP)


def _storage_error(values: Tensor) -> float:
    """The gap to allow if the log-probs themselves passed through 16 bits, and otherwise 0."""
    low_bits = values.float().view(torch.int32) & 0xFFF
    return 0.0 if low_bits.any() else _BF16_STEP * _rms(values)


def _barely_related(old: Tensor, new: Tensor) -> bool:
    """Whether the gap rivals the log-probs' own spread, which is small in a nearly uniform policy."""
    undecided = old.numel() >= 16 and old.mean() < -0.3
    return bool(undecided and (new - old).std() > 0.25 * old.std())


def _narrow_gaussian_error(old: Tensor) -> float:
    """The spread if means near 1 were off by a step of bf16. Only a density has positive log-probs."""
    if old.numel() < 2 or old.max() <= 0:
        return 0.0
    # Each dimension of a Gaussian adds 1/2 to its log-probs' variance, and minus its entropy to their mean.
    dimensions = max(2 * float(old.var()), 1.0)
    log_std = -float(old.mean()) / dimensions - 0.5 * math.log(2 * math.pi * math.e)
    return _BF16_STEP * math.sqrt(dimensions) / math.exp(max(log_std, -20))
