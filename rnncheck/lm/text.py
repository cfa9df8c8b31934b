"""The tokens that are decoded: a caller's, those of a text file, or text that the model samples itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncheck.config.load import read_limited
from rnncheck.errors import InputError, summary
from rnncheck.lm.model import Model

SEQUENCES = 8
_LONGEST_TOKEN = 32
"""More characters than the tokens of any text average, so that no more than is needed is tokenised."""


def given_tokens(tokens: Any) -> Tensor:
    try:
        ids = torch.as_tensor(tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"tokens must be token ids [B, T] ({summary(error)}).") from error
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise InputError(f"tokens must be token ids [B, T], not {ids.dtype} of shape {list(ids.shape)}.")
    return ids.long()


def read_text(path: str) -> str:
    try:
        return read_limited(path, "text").decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def tokenised(text: str, tokenizer: Any, length: int, batch: int | None) -> Tensor:
    """The text's start, cut into `batch` sequences. If `batch` is None, as many as it has, up to 8."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError("the model has no tokenizer beside it. Add its files, or leave --text out.")
    most = batch or SEQUENCES
    ids = tokenizer(text[: most * length * _LONGEST_TOKEN], add_special_tokens=False)["input_ids"]
    opening = [first for first in tokenizer("a")["input_ids"][:1] if first == tokenizer.bos_token_id]
    each = length - len(opening)
    if (count := min(most, len(ids) // each)) < (batch or 1):
        raise InputError(
            f"the text is too short: it has {len(ids):,} tokens, and {(batch or 1) * each:,} are needed. "
            f"Give a longer one, or lower --steps{', --batch' if batch else ''} or --prompt-tokens."
        )
    return torch.tensor([opening + ids[n * each : (n + 1) * each] for n in range(count)])


def sampled(model: Model, batch: int, length: int, seed: int, tick: Callable[[int, int], None]) -> Tensor:
    """Text that the model writes at a temperature of 1, after its opening token or else a random one."""
    generator = torch.Generator(model.device).manual_seed(seed)
    tokens = torch.randint(model.vocabulary, (batch, length), generator=generator, device=model.device)
    opening = getattr(model.module.config, "bos_token_id", None)
    if opening is not None and 0 <= opening < model.vocabulary:
        tokens[:, 0] = opening
    cache = None
    for step in range(1, length):
        tick(step, length)
        call = model(tokens[:, step - 1 : step], cache, step - 1)
        # The Gumbel trick. Unlike `multinomial`, it leaves a NaN for the measurement to report.
        noise = torch.empty_like(call.logits).exponential_(generator=generator).log()
        tokens[:, step], cache = (call.logits - noise).argmax(-1), call.cache
    return tokens
