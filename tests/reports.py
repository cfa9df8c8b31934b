"""Reports made by hand, so that each test states the figures that it is about."""

import copy
from functools import reduce

from rnncheck.config.load import override
from rnncheck.config.model import Config, Matrix, WorkloadConfig
from rnncheck.report import Report
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Environment, Workload
from rnncheck.schema.row import Row

GPU = {"device": "cuda:0", "gpu": "NVIDIA H100", "triton": "3.6.0", "cudnn": "9.19.0", "driver": "580.1"}
TF32 = {
    "products.ih.rounding": "nearest",
    "products.hh.rounding": "nearest",
    "products.ih.bits": 10,
    "products.hh.bits": 10,
    "ran": "tf32",
}
TRUNCATING = TF32 | {"products.hh.rounding": "truncate", "products.hh.shrink": -6.8e-4}


def row(backend="triton", mode="ieee", error=3e-7, **fields):
    """A healthy fp32 row of an LSTM, under `fields`."""
    healthy = {
        "workload": "main",
        "cell": "lstm",
        "status": "ok",
        "ran": "fp32",
        "rel_error": error,
        "rel_error_ci": error / 20,
        "gain": -error / 10,
        "gain_ci": error / 30,
        "mean_error": -error / 100,
        "mean_error_ci": error / 50,
        "worst_row_error": error * 1.2,
        "final_errors.h": error,
        "final_errors.c": error,
        "grad_rel_error": error * 2,
        "worst_grad": "weight_hh_l0",
        "curve_steps": [16, 128, 1024],
        "curve_rel_error": [error / 2, error, error],
        "curve_gain": [-error / 20, -error / 10, -error / 10],
        "age_steps": [8, 64, 512],
        "age_rel_error": [error / 2, error, error],
        "age_gain": [-error / 20, -error / 10, -error / 10],
        "trend": "flat",
        "dynamics": "stable",
        "step_rel_error": error / 4,
        "products.ih.shrink": 1e-9,
        "products.hh.shrink": -1e-9,
        "products.ih.rounding": "exact",
        "products.hh.rounding": "exact",
        "products.ih.bits": 23,
        "products.hh.bits": 23,
        "output_dtype": "float32",
        "stepping_error": error,
    }
    return Row(backend=backend, mode=mode, **nested(healthy | fields))


def nested(fields):
    """With names such as `products.hh.bits` put into their maps."""
    found = {}
    for name, value in fields.items():
        *path, last = name.split(".")
        reduce(lambda inner, key: inner.setdefault(key, {}), path, found)[last] = copy.copy(value)
    return found


def lost(backend, status, mode="ieee", **fields):
    """A row with no figures."""
    plain = {"workload": "main", "cell": "lstm", "reason": "it went wrong", "dynamics": "stable"}
    return Row(backend=backend, mode=mode, status=status, **plain | fields)


def timed(ms, spread=0.01, over=("scan ieee", 100.0)):
    """The fields of a row whose forward pass takes `ms`, and training three times that."""
    fields = {"timed_steps": 1024, "speedup_over": over[0], "compile_s": 1.5}
    for name, time in (("forward", ms), ("train", 3 * ms)):
        fields |= {
            f"{name}_ms": time,
            f"{name}_spread": spread,
            f"{name}_steps_per_s": 64 * 1024 / time * 1e3,
            f"{name}_speedup": over[1] / ms,
            f"{name}_peak_bytes": 1 << 30,
        }
    return fields


CHECKS = (
    "equations",
    "gradients",
    "initial_state",
    "split",
    "resets",
    "reset_gradients",
    "causality",
    "rows",
)
CHECKS += ("padding", "final_state", "state_gradients", "outliers")


def checked(**others):
    """The fields of a row in which every check held, but for `others`: by check, (its status, its note)."""
    return {
        "checks": dict.fromkeys(CHECKS, "held") | {name: status for name, (status, _) in others.items()},
        "check_notes": {name: note for name, (_, note) in others.items()},
    }


def long_episode(error, growth=1.0, **fields):
    """The fields of a row whose long episode ends at `error`, which is `growth` times that of step 16."""
    steps = [2**n for n in range(14)]
    errors = [error * growth ** (max(n - 4, 0) / 9 - 1) for n in range(14)]
    return {
        "long_rel_error": error,
        "long_gain": -error / 10,
        "long_growth": growth,
        "long_trend": "growing" if growth > 2 else "flat",
        "long_curve_steps": steps,
        "long_curve_rel_error": errors,
        "long_curve_gain": [-each / 10 for each in errors],
    } | fields


def report(*rows, workload=None, environment=None, matrix=None, **fields):
    """A report of these rows. With no `matrix`, it plans no others."""
    sizes = {"batch": 64, "steps": 1024, "input_size": 32, "hidden": 256, "layers": 1, "draws": 4}
    facts = sizes | {"resets": 650, "regime": "long-memory", "interval_over": "weights"}
    facts |= {"weights_hash": "w", "inputs_hash": "x"}
    places = {(r.workload, r.cell): r.dynamics for r in rows}
    names = list(dict.fromkeys(name for name, _ in places)) or ["main"]
    versions = {"rnncheck": "0.1.0", "python": "3.12.1", "platform": "Linux x86_64", "torch": "2.11.0"}
    return Report(
        created="2026-01-01T00:00:00+00:00",
        environment=Environment(**versions | GPU | (environment or {})),
        config=Config(
            workloads=[WorkloadConfig(name=name, **sizes) for name in names], matrix=Matrix(**matrix or {})
        ),
        workloads=[
            Workload(name=name, cell=cell, **facts | {"dynamics": dynamics} | (workload or {}))
            for (name, cell), dynamics in places.items()
        ],
        rows=list(rows),
        **fields,
    ).concluded()


def found(made, kind):
    """The conclusions of that kind in a report's verdict."""
    return [conclusion for conclusion in made.verdict if conclusion.kind == kind]


def settings(conclusion):
    """The settings of the rows that a conclusion is about, such as `triton tf32`."""
    return list(dict.fromkeys(map(setting, conclusion.rows)))


def judge(report, baseline=None, **options):
    """`report`, judged under these options."""
    config = override(report.config, baseline=baseline and "baseline.json", **options)
    return report.model_copy(update={"config": config}).judged(baseline)


def default_audit():
    """The 18 rows of a default audit on a GPU."""
    rows = []
    checks = checked(padding=("not checked", "the workload has no padding"))
    for cell in ("gru", "lstm"):
        for backend, ms in (("scan", 100.0), ("cudnn", 12.3), ("triton", 2.91)):
            shared = {"cell": cell, **checks}
            ieee = row(backend, "ieee", **shared, **timed(ms), **long_episode(2e-6, 7))
            if backend == "triton":
                drift = TRUNCATING | long_episode(2.3e-3, 9.6) | {"gain": -2.5e-4, "levels_off_at": 128}
                tf32 = row(backend, "tf32", 1.4e-3, **shared, **drift, **timed(ms * 0.8))
                split = {"ran": "fp32 in, tf32x3 rec", **long_episode(3e-6), **timed(ms * 0.9)}
                tf32x3 = row(backend, "tf32x3", 1.2e-6, **shared, **split)
            else:
                tf32 = row(backend, "tf32", 4.8e-4, **shared, **TF32, **timed(ms * 0.8), **long_episode(6e-4))
                copy = {"mode": "tf32x3", "note": "has no tf32x3, so fp32 ran", "same_as": f"{backend} ieee"}
                tf32x3 = ieee.model_copy(update=copy)
            rows += [ieee, tf32, tf32x3]
    episodes = {"median_episode": 68, "longest_episode": 812, "long_steps": 8192, "long_dynamics": "stable"}
    matrix = {"backends": "scan,cudnn,triton", "modes": "ieee,tf32,tf32x3"}
    return report(*rows, workload=episodes, matrix=matrix)
