"""The metric table: each figure of a row that says how good it is, and how the gate judges it.

The config's limits, the command's flags, the gate, `diff`, the columns and the reference page all follow from
`METRICS`. This module imports nothing, so that `--help` can read it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

FP32_GRADE = 1e-5
"""Below this, errors and gains are those of fp32's own rounding."""

DEFAULT_MAX_EXCESS = 5.0
"""The limit on `excess` where none is given. docs/method.md says how it was calibrated."""

Group = Literal["Against float64", "The long episode", "Serving", "The policy", "The tokens", "Time, in ms"]


@dataclass(frozen=True)
class BaselineRule:
    """How far a figure may rise above its baseline, beyond the gate's `baseline_ratio`."""

    scale: str | None = None
    """An error that the figure is a part of. Up to that error's size, the figure can rise by chance."""
    slack: float = 0.0
    """By what share chance moves the figure."""
    rests_on: tuple[str, ...] = ()
    """The workload's sizes whose product counts the values behind the figure. Few values need more slack."""
    squared: bool = False
    """It grows as the square of an error, as a KL does. So the gate's ratio and floor are squared for it."""


@dataclass(frozen=True)
class Metric:
    """A figure of a row, with how it is named, shown and judged."""

    field: str
    """A field of a row. In `products.*.shrink`, the star stands for every key of that map."""
    label: str
    """Its name in a column or a sentence."""
    meaning: str
    group: Group = "Against float64"
    limit: str | None = None
    """The config key that limits its size. With hyphens, that is its flag too."""
    shares_limit: bool = False
    """The limit is named for another figure, and holds this one only in the rows that have it."""
    baseline: BaselineRule | None = None
    no_baseline: str = ""
    """Why a baseline need not hold it."""
    measured_on: Literal["rollout", "long episode", "short calls"] = "rollout"
    """Chaos in a rollout or a long episode makes its figures meaningless. Short calls have none."""
    signed: bool = False
    unit: Literal["", "times", "share", "ms"] = ""
    """How it is shown: as `7.4e-4` by default, or as `2.5x`, `12%` or `18.5`."""
    needs: str = ""
    """What it takes to be measured."""
    headline: bool = False
    """It is shown without `--details`, by `diff`, and in JUnit."""

    def figures(self, row: Any) -> dict[str, float | None]:
        """Its values in a row or a section, by names such as `rel_error` or `final_errors.h`."""
        field, *path = self.field.split(".")
        value = getattr(row, field, None)
        if not path:
            return {field: value}
        return {
            self.field.replace("*", key): getattr(entry, path[1]) if path[1:] else entry
            for key, entry in (value or {}).items()
        }

    @property
    def name(self) -> str:
        """The field without its star, as `final_errors` or `shrink`."""
        return self.field.removesuffix(".*").rpartition(".")[2]


_ERROR = BaselineRule()
_PART = BaselineRule("rel_error", 0.25)
NEEDS_HEAD = "it needs --head, with a policy that has such a figure"
_GRADIENTS = "it needs gradients, which --no-grad turns off"
_LONG = "it needs the long episode, which --inputs and --no-long-episode skip"
_KL_IS_HELD = "it is a part of `logit_kl`, which is held"
_NEAR_TIES = "it counts near ties, which fall either way by chance"
_SPEED = "`max_slowdown` holds its ratio to another row's, which a slower host does not change"

# What the metrics of a group share.
_long = partial(Metric, group="The long episode", measured_on="long episode", headline=True)
_serving = partial(Metric, group="Serving", baseline=_PART)
_served_error = partial(_serving, limit="max_rel_error", shares_limit=True)
_policy = partial(Metric, group="The policy", headline=True)
_tokens = partial(Metric, group="The tokens")
_time = partial(Metric, group="Time, in ms", no_baseline=_SPEED, unit="ms", headline=True)

_ALL = (
    Metric(
        "rel_error",
        "relative error",
        "The norm of the outputs' error over that of the true outputs",
        limit="max_rel_error",
        baseline=_ERROR,
        headline=True,
    ),
    Metric(
        "gain",
        "bias (gain)",
        "The accumulated bias: by what share the outputs are too large, or if negative too small",
        limit="max_gain",
        baseline=BaselineRule("rel_error", 0.25, ("batch", "hidden", "steps")),
        signed=True,
        headline=True,
    ),
    Metric(
        "grad_rel_error",
        "gradient error",
        "The largest relative error among the gradients, for one fixed random cotangent",
        limit="max_grad_error",
        baseline=_ERROR,
        needs=_GRADIENTS,
        headline=True,
    ),
    Metric(
        "excess",
        "times expected",
        "The largest ratio of one of the row's errors to that of a plain, right implementation",
        limit="max_excess",
        unit="times",
        no_baseline="the errors that it is a ratio of are held",
        headline=True,
    ),
    Metric(
        "grad_hh_error",
        "step weights' gradient",
        "The largest among the gradients of the step's own weights, such as W_hh",
        baseline=BaselineRule("rel_error"),
    ),
    Metric(
        "state_grad_error",
        "state gradient",
        "The worst error among the gradients through the final state and of the initial state",
        limit="max_state_grad_error",
        baseline=BaselineRule("grad_rel_error", 0.25, ("batch", "hidden")),
        measured_on="short calls",
        needs=_GRADIENTS,
    ),
    Metric(
        "worst_row_error",
        "worst row",
        "The largest relative error of one sequence in the batch",
        limit="max_worst_row_error",
        baseline=BaselineRule("rel_error", 0.25, ("hidden", "steps")),
    ),
    Metric("worst_head_error", "worst head", "The largest relative error of one head", baseline=_PART),
    Metric(
        "final_errors.*",
        "final",
        "By state part, the final state's relative error over the rows that do not end in padding",
        limit="max_final_error",
        baseline=BaselineRule("rel_error", 0.25, ("hidden", "batch")),
    ),
    Metric(
        "mean_error",
        "mean signed error",
        "The mean error over the root mean square of the true outputs",
        no_baseline="it is never larger than `rel_error`, and shrinkage cancels in it",
        signed=True,
    ),
    Metric(
        "step_rel_error",
        "one-step error",
        "The relative error of single steps from the reference's states",
        limit="max_step_error",
        baseline=BaselineRule(None, 0.25, ("batch", "hidden")),
        measured_on="short calls",
    ),
    Metric(
        "products.*.shrink",
        "shrink",
        "By product, the share by which it comes out too large in one step, or if negative too small",
        limit="max_shrink",
        no_baseline="the product's observed rounding is held, which is its cause",
        measured_on="short calls",
        signed=True,
    ),
    Metric(
        "corner_errors.*",
        "hard corner",
        "By hard corner of a linear cell, the relative error on planted gates and keys",
        baseline=_PART,
        measured_on="short calls",
    ),
    _long(
        "long_rel_error",
        "long error",
        "`rel_error` over the last half of the long episode",
        limit="max_long_error",
        baseline=BaselineRule(None, 0.25, ("batch", "hidden")),
        needs=_LONG,
    ),
    _long(
        "long_gain",
        "long bias",
        "`gain` over the last half of the long episode",
        baseline=BaselineRule("long_rel_error", 0.25, ("batch", "hidden")),
        signed=True,
    ),
    _served_error(
        "decode_error",
        "decode error",
        "The relative error in calls of one step, of a linear cell or of your backend",
    ),
    _served_error(
        "handover_error",
        "prefill, then decode",
        "The relative error of decode, from the state that prefill left after half of the steps",
    ),
    _served_error(
        "second_prefill_error",
        "prefill, then prefill",
        "The relative error of a second prefill, from the state that the first left after half of the steps",
    ),
    _serving(
        "prefill_decode_gap",
        "prefill against decode",
        "How far decode's outputs are from prefill's, relative to the true outputs",
    ),
    _serving(
        "stream_rel_error",
        "frame by frame",
        "The relative error of an int8 row when it is fed one step in each call",
    ),
    _policy(
        "stepping_error",
        "against stepping",
        "The relative error against the path on which RL collects",
        limit="max_stepping_error",
        baseline=_PART,
        headline=False,
    ),
    _policy(
        "policy_kl",
        "KL divergence",
        "The mean KL divergence between the policy that collects and the one that trains",
        limit="max_policy_kl",
        no_baseline="it is about half the square of `ratio_spread`, which is held",
        needs=NEEDS_HEAD,
    ),
    _policy(
        "ratio_spread",
        "PPO ratio spread",
        "The root mean square distance of the PPO ratio from 1",
        limit="max_ratio_spread",
        baseline=_PART,
        needs=NEEDS_HEAD,
    ),
    _policy(
        "bias_spread",
        "of which bias",
        "The part of `ratio_spread` that bias causes",
        limit="max_bias_spread",
        baseline=BaselineRule("ratio_spread"),
        needs=NEEDS_HEAD,
    ),
    _policy(
        "ratio_worst",
        "worst ratio - 1",
        "The PPO ratio's largest distance from 1, over the actions that collection drew",
        no_baseline="it rests on one step, and `ratio_spread` is held",
    ),
    _policy(
        "changed_actions",
        "changed actions",
        "The share of steps whose most likely action differs, from 0 to 1",
        limit="max_changed_actions",
        unit="share",
        no_baseline=_NEAR_TIES,
        needs=NEEDS_HEAD,
    ),
    _policy(
        "value_error",
        "value error",
        "The relative error of a value head's outputs against collection",
        baseline=_PART,
    ),
    _tokens(
        "logit_kl",
        "KL",
        "The mean KL divergence of the next-token distribution from that of an fp32 state, in nats",
        limit="max_kl",
        baseline=BaselineRule(squared=True),
        needs="only `rnncheck lm` measures it",
        headline=True,
    ),
    _tokens(
        "p99_kl",
        "99th percentile",
        "The KL that one decoded step in a hundred exceeds",
        no_baseline=_KL_IS_HELD,
    ),
    _tokens("worst_kl", "worst step", "The largest KL of one step", no_baseline=_KL_IS_HELD),
    _tokens(
        "layer_kl.*",
        "KL of layer",
        "By recurrent layer, `logit_kl` with only that layer's state narrowed",
        no_baseline=_KL_IS_HELD,
    ),
    _tokens(
        "changed_tokens",
        "changed tokens",
        "The share of decoded steps whose most likely token differs, from 0 to 1",
        no_baseline=_NEAR_TIES,
        unit="share",
        headline=True,
    ),
    _tokens(
        "perplexity_change",
        "perplexity change",
        "The text's perplexity over that with an fp32 state, less 1",
        no_baseline="its sign and size are mostly chance, and `logit_kl` is held",
        signed=True,
        headline=True,
    ),
    _time("forward_ms", "forward", "The median time of forward"),
    _time("train_ms", "train", "The median time of forward with backward"),
)

METRICS = {metric.name: metric for metric in _ALL}
LIMITS = {metric.limit: metric for metric in _ALL if metric.limit and not metric.shares_limit}
"""By config key, the metric that it is named for."""


def metric_of(figure: str) -> Metric | None:
    """The metric of a figure's name, such as `final_errors.h` or `products.hh.shrink`."""
    return METRICS.get(figure.partition(".")[0]) or METRICS.get(figure.rpartition(".")[2])


def held_figures(*sections: Any) -> dict[str, float | None]:
    """The figures that a baseline holds, where these sections or rows have them."""
    found = (metric.figures(section) for metric in _ALL if metric.baseline for section in sections)
    return {name: value for figures in found for name, value in figures.items() if value is not None}
