"""The figures that the audit's stages return. A report's row is all of these sections together."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from rnncheck.formats.modes import BF16, TF32, Arithmetic


class Record(BaseModel):
    """A part of a saved report. JSON has no NaN and no infinity."""

    model_config = ConfigDict(allow_inf_nan=False)


class Section(BaseModel):
    """Its figures may be NaN or infinite, and become null in the row."""

    model_config = ConfigDict(extra="forbid")

    reasons: dict[str, str] = {}
    """By field, why a figure that one would expect is null."""


Trend = Literal["flat", "growing"]


class DriftFigures(Section):
    rel_error: float | None = None
    rel_error_ci: float | None = None
    gain: float | None = None
    gain_ci: float | None = None
    """The half-width of a 95% interval, as are `rel_error_ci` and `mean_error_ci`."""
    mean_error: float | None = None
    """Mean signed error over the reference's root mean square."""
    mean_error_ci: float | None = None
    worst_row_error: float | None = None
    final_errors: dict[str, float | None] = {}
    """By state part."""

    curve_steps: list[int] = []
    """The last step of each window of `curve_rel_error` and `curve_gain`. Windows double in length."""
    curve_rel_error: list[float | None] = []
    curve_gain: list[float | None] = []
    age_steps: list[int] = []
    """The same for `age_rel_error` and `age_gain`, counted from the last reset."""
    age_rel_error: list[float | None] = []
    age_gain: list[float | None] = []
    trend: Trend | None = None
    """`flat` or `growing`, at the oldest ages. None when the episodes are too short to know."""
    growth: float | None = None
    """Error in the oldest window of ages, over the error two windows earlier."""
    levels_off_at: int | None = None
    """The age at which an error that rose at first, and is then flat, has stopped rising."""
    flips: int | None = None
    """How often a discrete choice in your own cell, such as a sample, fell otherwise than in float64."""
    flipped_steps: float | None = None
    """The fraction of the steps that no error counts, since they follow such a flip."""


class GradientFigures(Section):
    grad_rel_error: float | None = None
    worst_grad: str | None = None
    """The gradient that has `grad_rel_error`, e.g. `weight_hh_l0` or `x`."""
    grad_hh_error: float | None = None
    """The worst error among the gradients of the step's own weights, which sum over every step."""


class ExpectedFigures(Section):
    """What a plain, right implementation gets in the row's arithmetic, and how far the row is from that."""

    expected_error: float | None = None
    """The `rel_error` that a plain, right implementation gets in the row's arithmetic."""
    expected: dict[str, float | None] = {}
    """Each of that implementation's errors, by figure. None where that is not finite either."""
    excess: float | None = None
    """The largest ratio of one of the row's errors to the expected one."""
    excess_figure: str | None = None
    """The figure that has the row's `excess`, such as `long_rel_error`."""
    excess_from_step: int | None = None
    """The step from which that figure stands out, if it is measured along the steps."""
    excess_cause: str | None = None
    """The observed arithmetic that accounts for a large excess."""
    unexplained: dict[str, str] = {}
    """By figure, a gross error that no observed rounding explains, in words."""


class RepeatFigures(Section):
    repeat_noise: float | None = None
    """The relative difference of two identical runs' outputs. `grad_repeat_noise` is the gradients'."""
    grad_repeat_noise: float | None = None
    reruns: dict[str, list[float | None]] = {}
    """By figure, its values in further runs. Only a row whose noise moves its errors has any."""


class LongEpisodeFigures(Section):
    """Forward only and with no resets, on slow units or on the user's weights."""

    long_rel_error: float | None = None
    """Over the episode's last half, as is `long_gain`."""
    long_gain: float | None = None
    long_growth: float | None = None
    """`long_rel_error` over the error of steps 9 to 16."""
    long_trend: Trend | None = None
    """The long episode's `trend`. Its other `long_` fields likewise mirror the rollout's."""
    long_levels_off_at: int | None = None
    long_curve_steps: list[int] = []
    long_curve_rel_error: list[float | None] = []
    long_curve_gain: list[float | None] = []


ObservedRounding = Literal["exact", "nearest", "truncate", "stochastic", "quantised", "unknown"]
CheckStatus = Literal["held", "violated", "not checked"]


class ProductReading(Record):
    """How one product treats its operands."""

    rounding: ObservedRounding | None = None
    """`exact`, `nearest`, `truncate`, `stochastic`, `quantised` or `unknown`."""
    bits: int | None = None
    """The mantissa bits that it keeps."""
    shrink: float | None = None
    """By what share the product comes out too small or too large, on average."""
    shrink_ci: float | None = None
    """The half-width of the shrink's 95% interval."""
    reason: str | None = None
    """Why the shrink is null, or the rounding unknown."""


class ArithmeticFigures(Section):
    step_rel_error: float | None = None
    """Error of single steps taken from the reference's states."""
    products: dict[str, ProductReading] = {}
    """By matrix product, such as `ih` and `hh`, its reading."""
    output_dtype: str | None = None
    """The dtype of the outputs that the backend returned."""
    forward_dtype: str | None = None
    """The dtypes of the forward products that torch ran, joined by `+`. Set when executions are compared."""
    backward_dtype: str | None = None
    """The same for the backward products."""
    mismatch: str | None = None
    """Set when the observed arithmetic is not what the row was set to; says how it differs."""


class CheckFigures(Section):
    wrong: str | None = None
    """Set when the backend computes something other than this network; says where it goes wrong."""
    checks: dict[str, CheckStatus] = {}
    """By check: `held`, `violated` or `not checked`."""
    check_notes: dict[str, str] = {}
    """By check, what was planted and what happened, or why it was not checked."""
    informing_checks: list[str] = []
    """The violated checks that fail nothing, since the workload does not depend on what they check."""
    failing_call: str | None = None
    """The path of an inputs file with the smallest call that was found to show a kernel's fault."""
    state_grad_error: float | None = None
    """The worst error among the gradients through the final state and of the initial state."""
    batch_invariant: bool | None = None
    """Whether a row has the same bits alone as in its batch, and in single steps as in one call."""
    prefix_invariant: bool | None = None
    """Whether earlier outputs keep their bits when later inputs change. Rounding alone can change them."""


class Throughput(Section):
    timed_steps: int | None = None
    """Steps in each timed run: fewer than the workload's when it was streamed in chunks."""
    forward_ms: float | None = None
    forward_spread: float | None = None
    """The interquartile range over the median, as is `train_spread`. None for a single sample."""
    forward_steps_per_s: float | None = None
    """Batch rows times steps per second, as is `train_steps_per_s`."""
    forward_speedup: float | None = None
    """The speed-up over `speedup_over`, as is `train_speedup`."""
    forward_peak_bytes: int | None = None
    """The peak GPU memory beyond inputs and weights, as is `train_peak_bytes`."""
    train_ms: float | None = None
    train_spread: float | None = None
    train_steps_per_s: float | None = None
    train_speedup: float | None = None
    train_peak_bytes: int | None = None
    speedup_over: str | None = None
    """`backend mode` of the first timed row of this workload and cell."""
    compile_s: float | None = None
    """What the first calls took beyond a warm one: compiling, tracing and loading."""


PolicyPart = Literal["rnn", "cell", "whole"]


class PolicyFigures(Section):
    stepping_error: float | None = None
    policy_kl: float | None = None
    ratio_spread: float | None = None
    bias_spread: float | None = None
    """The part of `ratio_spread` that bias causes."""
    ratio_worst: float | None = None
    """The largest distance of the ratio from 1, over the actions that collection drew."""
    changed_actions: float | None = None
    value_error: float | None = None
    """The relative error of a value head's outputs."""
    policy_part: PolicyPart | None = None
    """What ran in the row's arithmetic: the RNN or a user's cell before a head, or the whole policy."""
    collected_by: str | None = None
    """What these figures are against: the setting that `--collect` named, or None for fp32 stepping."""


INPUT_ROUNDINGS = {
    "bf16": Arithmetic(BF16, "nearest"),
    "truncated bf16": Arithmetic(BF16, "truncate"),
    "fp16 or tf32": Arithmetic(TF32, "nearest"),
    "truncated tf32": Arithmetic(TF32, "truncate"),
}
"""The values of `rounded_inputs`, coarsest first. fp16 and TF32 keep the same bits."""


class LinearFigures(Section):
    output_floor: float | None = None
    """The error that rounding the true outputs to `output_dtype` leaves. No backend can do better."""
    worst_head: int | None = None
    """The index of the head that has `worst_head_error`."""
    worst_head_error: float | None = None
    """Relative to that head's own outputs."""

    # These three are taken over the last half of the first draw's first 4,096 steps.
    decode_error: float | None = None
    prefill_decode_gap: float | None = None
    """How far decode's outputs are from prefill's, relative to the true outputs."""
    handover_error: float | None = None
    """The error of decode, where it starts from the state that prefill left after the first half."""
    second_prefill_error: float | None = None
    """The error of a second prefill, where it starts from that same state."""
    served_with: str | None = None
    """The backend that took the other half of prefill and decode. It may be the row's own."""

    corner_errors: dict[str, float | None] = {}
    """By hard corner, the error on planted inputs. Null where it was not finite."""
    corner_mistakes: dict[str, str] = {}
    """By hard corner, the known mistake that explains a gross error there."""
    overflow_log_decay: float | None = None
    """The log decay, at every step, from which the outputs are not finite. It is sought once any are not."""
    rounded_inputs: dict[str, str] = {}
    """By input, what it was seen to pass through beyond the row's mode. `decay` stands for exp(g)."""
    rounded_in_decode: dict[str, str] = {}
    """The same for those that are rounded only in calls of one step."""
    exact_products: str | None = None
    """What makes the products keep fp32's bits, where no mode does."""
    state_format: str | None = None
    """`bf16` or `fp16`, if the state that the backend returns has no more bits than that."""
    state_underflow: float | None = None
    """The share of a stored state's squared error, or of its KL, that fp32's exponents would remove."""


class DeployedFigures(Section):
    """An int8 row when it is fed frame by frame, which gives each step's inputs a scale of their own."""

    stream_rel_error: float | None = None
    stream_gain: float | None = None
    """An int8 row's `gain` when fed frame by frame, and likewise `stream_trend` and `stream_growth`."""
    stream_trend: Trend | None = None
    stream_growth: float | None = None
    stream_curve_rel_error: list[float | None] = []
    """The frame-by-frame error at each of `curve_steps`."""
    stream_gap: float | None = None
    """The distance of the frame-by-frame outputs from the row's own, relative to the true outputs."""
    whole_call_steps: int | None = None
    """The steps in each of the row's own calls, where no reset ends one sooner."""


class TokenFigures(Section):
    """A state format's effect on the next-token distribution, against an fp32 state."""

    logit_kl: float | None = None
    logit_kl_ci: float | None = None
    """The half-width of a 95% interval over the sequences."""
    worst_kl: float | None = None
    worst_kl_at: tuple[int, int] | None = None
    """The sequence, from 0, and the decoded step, from 1, that have `worst_kl`."""
    p99_kl: float | None = None
    changed_tokens: float | None = None
    perplexity_change: float | None = None
    kl_curve: list[float | None] = []
    kl_curve_steps: list[int] = []
    """The last decoded step of each window whose mean KL `kl_curve` has. Windows double in length."""
    layer_kl: dict[str, float | None] = {}
    """By the layer's number in the model."""
    state_bytes: int | None = None
    """The size of one sequence's recurrent states, scales included."""
    state_overflows: bool | None = None
    """Whether the KL is not finite only because states exceed the format's range."""

    @property
    def kl_by_step(self) -> dict[int, float | None]:
        return dict(zip(self.kl_curve_steps, self.kl_curve, strict=False))


class LayerPlan(Record):
    """A state dtype for each layer, with the figures of a run that stored the states so."""

    state_dtypes: dict[str, str]
    state_bytes: int
    logit_kl: float
    changed_tokens: float
    growing: bool
    """Whether its KL is still growing at the last step."""


class LanguageModel(Record):
    """The model and the text of a workload that `rnncheck lm` measured."""

    family: str
    """transformers' `model_type`."""
    parameters: int
    prompt_tokens: int
    sampled: bool
    """Whether the model wrote the text itself."""
    perplexity: float | None = None
    """On the decoded tokens, with an fp32 state."""
    path_kl: float | None = None
    """The mean KL between one call over the whole text and prefill followed by steps, both in fp32."""
    plan: LayerPlan | None = None
