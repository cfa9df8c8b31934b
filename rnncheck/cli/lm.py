"""The command `lm`."""

from typing import Annotated, Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli.audits import run_and_exit

_TEXT: dict[str, o.Option] = {
    "text": (str, "FILE", "UTF-8 text to decode. Without it, the model samples its own."),
    "prompt_tokens": (int, "N", "Tokens of each sequence that are prefilled in one call (256)."),
    "steps": (int, "N", "Tokens that are then decoded one at a time (512)."),
    "batch": (int, "N", "Sequences (4, or 8 on a GPU, if the text has as many)."),
    "seed": (int, "N", "Seed of the sampled text."),
}
_STATES: dict[str, o.Option] = {
    "state_dtypes": o.MATRIX["state_dtypes"],
    "state_every": o.MATRIX["state_every"],
    "max_kl": (
        float,
        "X",
        "The KL that a state may cost. Each format in --state-dtypes must be within it. Without that list, "
        "some narrow format must.",
    ),
}
_MODEL: dict[str, o.Option] = {
    "dtype": (str, "NAME", "What the model computes in: fp32 (the default), bf16 or fp16."),
    "trust_remote_code": (bool, None, "Run the code that comes with the model."),
    **o.DEVICE,
}
_GATE = {name: o.GATE[name] for name in ("baseline", "no_baseline", "baseline_ratio", "require_gpu")}


@o.with_options(_TEXT, _STATES, _MODEL, o.CONFIG, _GATE, o.DETAILS, o.OUTPUTS)
def lm(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder, or its name on the hub.")],
    **options: Any,
) -> None:
    """Find how small a language model's recurrent state can be.

    Decodes text with the cached state stored in each format, and measures what that does to the next tokens.
    """
    from rnncheck.lm.api import audit, files_of, mode_of
    from rnncheck.lm.model import Subject

    text, prompt_tokens = options.pop("text"), options.pop("prompt_tokens")
    is_trusted = bool(options.pop("trust_remote_code"))
    options["modes"] = mode_of(options.pop("dtype"))

    def measure(config: Any, deliver: Any, progress: Any) -> Any:
        return audit(config, Subject(model, None, text, prompt_tokens, is_trusted), deliver, progress)

    run_and_exit(options, measure, text, *files_of(model))
