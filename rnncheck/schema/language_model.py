"""What a report holds about a language model whose recurrent states were stored in narrow formats."""

from rnncheck.schema.figures import Record, Section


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
