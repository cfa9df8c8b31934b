"""What is audited: a causal language model of transformers, and the tokens that it decodes."""

import copy
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rnncheck.audit.preparation import device_bytes, host_bytes
from rnncheck.config.load import read_limited
from rnncheck.config.model import WorkloadConfig
from rnncheck.errors import InputError, summary

PROMPT_TOKENS, STEPS = 256, 512
SEQUENCES = {"cpu": 4, "cuda": 8}
_MOST_TOKENS = 1 << 24
_LONGEST_TOKEN = 32
"""More characters than the tokens of any text average, so that no more than is needed is tokenised."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_BYTES_PER_PARAMETER = 6
"""A model is held in fp32, and for a while in bf16 too."""


def _check_fits(parameters: int, device: torch.device) -> None:
    needed = parameters * _BYTES_PER_PARAMETER
    there = device_bytes(device) if device.type == "cuda" else host_bytes()
    if needed > there:
        raise InputError(
            f"the model does not fit in memory: its {parameters:,} parameters take {needed / 2**30:,.1f} GiB "
            f"in fp32 and bf16 together, and {device} has {there / 2**30:,.1f} GiB."
        )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers without its progress bars and its remarks on missing kernels."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("language models need transformers: pip install 'transformers>=5.17'") from error
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Turns whatever transformers raises on a folder or a name into one error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{what} needs code of its own. To run that, give --trust-remote-code."
            ) from error
        raise InputError(f"cannot load {what}: {summary(error)}") from error


def _refuse_quantised(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError(
            "the model's weights are quantised, so it cannot run in fp32. Give the original model."
        )


@dataclass(frozen=True)
class Call:
    """The results of one call of a model."""

    logits: Tensor
    """[B, vocabulary], after the last token."""
    hidden: Tensor
    """[B, T, width]: what the output layer is fed. `Model.logits_of` turns it into logits."""
    cache: Any


class Model:
    """A model that is ours to use: in evaluation mode, and shared with no caller."""

    def __init__(self, module: Any) -> None:
        self.module = module.eval()
        self.head = module.get_output_embeddings()
        if self.head is None:
            raise InputError(f"{type(module).__name__} gives no logits. Load it with AutoModelForCausalLM.")
        self.family: str = module.config.model_type
        self.device: torch.device = self.head.weight.device
        self.vocabulary, self.width = self.head.weight.shape
        self._takes_positions = "position_ids" in inspect.signature(module.forward).parameters
        self._cache_name = _CACHE_NAMES[0]

    @classmethod
    def load(cls, name: str, device: torch.device, trust_remote_code: bool) -> "Model":
        """The model in a folder or on the hub, in fp32."""
        import transformers

        auto, trust = transformers.AutoModelForCausalLM, {"trust_remote_code": trust_remote_code}
        with _reading(f"the model {name}"):
            config = transformers.AutoConfig.from_pretrained(name, **trust)
            _refuse_quantised(config)
            with torch.device("meta"):
                parameters = auto.from_config(config, **trust).num_parameters()
            for place in {device, torch.device("cpu")}:
                _check_fits(parameters, place)
            module, loaded = auto.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **trust
            )
        if missing := sorted(loaded["missing_keys"]):
            raise InputError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
        return cls(module.to(device))

    @classmethod
    def copy_of(cls, module: Any, device: torch.device) -> "Model":
        """An fp32 copy of a caller's model. Some families change their own weights when they are called."""
        if not hasattr(module, "get_output_embeddings"):
            raise InputError(
                f"the model must be transformers', a folder or a name, not {type(module).__name__}."
            )
        _refuse_quantised(module.config)
        _check_fits(module.num_parameters(), device)
        return cls(_copied(module, device, torch.float32))

    def in_dtype(self, dtype: torch.dtype) -> "Model":
        return self if dtype == torch.float32 else Model(_copied(self.module, self.device, dtype))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.module.parameters():
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def __call__(self, tokens: Tensor, cache: Any = None, start: int = 0) -> Call:
        """Feeds `tokens` [B, T], the first of which is at the position `start`."""
        seen: list[Tensor] = []

        def keep_the_last(hidden: Tensor) -> Tensor:  # All logits would take steps times vocabulary.
            seen.append(hidden)
            return hidden[:, -1:]

        options = {} if cache is None else {self._cache_name: cache}
        if self._takes_positions:
            positions = torch.arange(start, start + tokens.shape[1], device=self.device)
            options["position_ids"] = positions.expand(tokens.shape)
        output = self._forward(tokens, keep_the_last, use_cache=True, **options)
        self._cache_name = next((name for name in _CACHE_NAMES if name in output), self._cache_name)
        return Call(output.logits[:, -1], seen[0], output.get(self._cache_name))

    def logits_of(self, hidden: Tensor) -> Tensor:
        """The logits of `hidden` [N, width], with whatever scale or cap the model applies after its head."""
        any_token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        return self._forward(any_token, lambda _: hidden[None], use_cache=False).logits[0]

    def _forward(self, tokens: Tensor, head_input: Callable[[Tensor], Tensor], **options: Any) -> Any:
        with self.head.register_forward_pre_hook(lambda _, given: head_input(given[0])):
            try:
                return self.module(input_ids=tokens, return_dict=True, **options)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise InputError(f"the code of {self.family} raised {summary(error)}") from error


def _copied(module: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A copy as transformers would load it in `dtype`: a few weights and unsaved buffers stay in fp32."""
    kept_wide, saved = getattr(module, "_keep_in_fp32_modules_strict", None) or (), module.state_dict()
    copies = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        wanted = torch.float32 if name not in saved or any(part in name for part in kept_wide) else dtype
        moved = tensor.detach().to(device, wanted if tensor.is_floating_point() else None, copy=True)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = torch.nn.Parameter(moved, requires_grad=False) if is_weight else moved
    return copy.deepcopy(module, copies)


@dataclass(frozen=True)
class Subject:
    """What is audited, as far as no config holds it."""

    model: Any
    """A folder, a name on the hub, or a model of transformers."""
    tokens: Any = None
    text: str | None = None
    prompt_tokens: int | None = None
    trust_remote_code: bool = False
    functions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """The state dtypes that were given as callables, by name."""

    def __post_init__(self) -> None:
        prompt = self.prompt_tokens
        if prompt is not None and not (isinstance(prompt, Integral) and prompt > 0):
            raise InputError(f"--prompt-tokens must be a whole number from 1 up, not {prompt!r}.")
        if self.tokens is not None and self.text is not None:
            raise InputError("give tokens or text, not both.")
        is_a_path = self.is_named and (os.path.isabs(self.name) or self.name.startswith("."))
        if is_a_path and not os.path.isdir(self.name):
            raise InputError(
                f"there is no folder {self.name}. Give a model's folder, or its name on the hub."
            )

    @property
    def is_named(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    @property
    def is_sampled(self) -> bool:
        return self.tokens is None and self.text is None

    @property
    def name(self) -> str:
        if self.is_named:
            return os.path.expanduser(self.model)
        return getattr(self.model, "name_or_path", "") or f"<{type(self.model).__name__}>"

    def load(self, sizes: WorkloadConfig, device: torch.device) -> tuple[Model, Tensor, int]:
        """The model in fp32, the tokens [B, T], and the prompt's length. Tokens yet to be sampled are 0."""
        prompt, batch = int(self.prompt_tokens or PROMPT_TOKENS), sizes.batch or SEQUENCES[device.type]
        length = prompt + (sizes.steps or STEPS)
        if self.tokens is not None:
            tokens, prompt = self._given_tokens(sizes)
        elif batch * length > _MOST_TOKENS:
            raise InputError(f"that is {batch * length:,} tokens in all, and the limit is {_MOST_TOKENS:,}.")
        elif self.text is not None:
            tokens = self._tokenised(self.text, length, sizes.batch or 1, batch)
        else:
            tokens = torch.zeros(batch, length, dtype=torch.long)

        if self.is_named:
            model = Model.load(self.name, device, self.trust_remote_code)
        else:
            model = Model.copy_of(self.model, device)
        if not 0 <= tokens.min() <= tokens.max() < model.vocabulary:
            raise InputError(
                f"the token ids run from {tokens.min()} to {tokens.max()}, "
                f"and the model knows only {model.vocabulary:,} tokens."
            )
        return model, tokens.to(device), prompt

    def _given_tokens(self, sizes: WorkloadConfig) -> tuple[Tensor, int]:
        try:
            ids = torch.as_tensor(self.tokens)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"tokens must be token ids [B, T] ({summary(error)}).") from error
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
            raise InputError(f"tokens must be token ids [B, T], not {ids.dtype} of shape {list(ids.shape)}.")
        prompt = int(self.prompt_tokens or min(PROMPT_TOKENS, max(ids.shape[1] // 2, 1)))
        if ids.shape[1] < prompt + (sizes.steps or 1):
            raise InputError(
                f"the text is too short: its sequences have {ids.shape[1]:,} tokens, and a prompt of "
                f"{prompt:,} must leave {sizes.steps or 1:,} to decode."
            )
        return ids[: sizes.batch, : sizes.steps and prompt + sizes.steps].long(), prompt

    def _tokenised(self, path: str, length: int, fewest: int, most: int) -> Tensor:
        """The start of a text file, cut into as many sequences as it has, up to `most`."""
        import transformers

        try:
            text = read_limited(path, "text").decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        with _reading(f"the tokenizer of {self.name}"):
            trust = self.trust_remote_code
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=trust)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError("the model has no tokenizer beside it. Add its files, or leave --text out.")
        ids = tokenizer(text[: most * length * _LONGEST_TOKEN], add_special_tokens=False)["input_ids"]
        opening = [first for first in tokenizer("a")["input_ids"][:1] if first == tokenizer.bos_token_id]
        each = length - len(opening)
        if (count := min(most, len(ids) // each)) < fewest:
            raise InputError(
                f"the text is too short: it has {len(ids):,} tokens, and {fewest * each:,} are needed. "
                f"Give a longer one, or lower --steps{', --batch' * (fewest > 1)} or --prompt-tokens."
            )
        return torch.tensor([opening + ids[n * each : (n + 1) * each] for n in range(count)])
