"""Times `rnncheck lm` on an untrained hybrid of about a billion parameters, which is built from a config.

    python benchmarks/lm_hybrid.py --out DIR            # on a GPU: 4,096 decoded steps
    python benchmarks/lm_hybrid.py --out DIR --tiny     # anywhere, to try the script

The layers have the sizes of Qwen3.5-2B's. There are 16 of them in place of 24, and the vocabulary is smaller.
The weights are random, so the figures say what a run costs, and nothing about trained models.
"""

import argparse
import resource
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import tokenizers
import torch
import transformers

from rnncheck.cli import app, output

FULL = {
    "vocab_size": 65536,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 16,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
TINY = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "head_dim": 8,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
HEADS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
PILOT_STEPS = 64
STARTED = time.perf_counter()


def say(text):
    print(f"[{time.perf_counter() - STARTED:5.0f} s] {text}", flush=True)


def build(folder, sizes, device):
    """Saves the model, with a tokenizer of bytes."""
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**sizes, **HEADS, tie_word_embeddings=True)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, bias in model.named_parameters():
        if name.endswith("dt_bias"):  # The config's own forget within a step or two, unlike trained ones.
            bias.data.copy_(torch.logspace(-4, -1, len(bias)).expm1().log())
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    say(f"built {model.num_parameters():,} parameters")


def run(*arguments):
    """The command's exit code, and the time at which each stage had done each count of steps."""
    times = {}

    def update(done, total, label):
        times[label, done] = time.perf_counter()
        if done % 512 == 0:
            say(f"{label}: {done:,} of {total:,}")

    @contextmanager
    def progress():  # The command draws its own only on a terminal.
        yield update

    output.progress = progress
    say("rnncheck lm " + " ".join(map(str, arguments)))
    return app(["lm", *map(str, arguments)], standalone_mode=False), times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--seconds", type=float, default=280, help="the time that the whole script may take")
    options = parser.parse_args()
    device, steps = "cuda" if torch.cuda.is_available() else "cpu", 80 if options.tiny else 4096
    with tempfile.TemporaryDirectory() as folder:
        build(folder, TINY if options.tiny else FULL, device)
        common = (folder, "--text", argparse.__file__, "--batch", 2)
        code, times = run(
            *common, "--steps", PILOT_STEPS, "--max-kl", 1, "--json", options.out / "pilot.json"
        )
        if ("decoding", PILOT_STEPS) not in times:
            raise SystemExit(code)
        step = (times["decoding", PILOT_STEPS] - times["decoding", PILOT_STEPS // 2]) / (PILOT_STEPS // 2)
        # A plan by layer takes a second pass. A limit that every format meets calls for none.
        has_time_for_a_plan = 2.2 * step * steps + 30 < options.seconds - (time.perf_counter() - STARTED)
        say(f"{step * 1e3:.1f} ms a step, so there is {'' if has_time_for_a_plan else 'no '}time for a plan")
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        began, limit = time.perf_counter(), () if has_time_for_a_plan else ("--max-kl", 1)
        files = ("--json", options.out / "lm.json", "--html", options.out / "lm.html")
        code, _ = run(*common, "--steps", steps, *limit, *files, "--details")
    say(f"exit code {code} after {time.perf_counter() - began:.0f} s")
    say(f"peak of the host: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    if device == "cuda":
        say(f"peak of the GPU: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB allocated")
    raise SystemExit(code)


if __name__ == "__main__":
    main()
