"""Reading a report of an earlier version. This is the only code that knows what those held."""

from typing import Any

from rnncheck.config.model import SIZES
from rnncheck.metrics import METRICS
from rnncheck.schema.row import depends_on_call_length

Json = dict[str, Any]

_PRODUCT_FIELDS = {
    "rounding": "rounding_{}",
    "bits": "bits_{}",
    "shrink": "shrink_{}",
    "shrink_ci": "shrink_{}_ci",
}
_RENAMED = {
    **{f"final_{part}_error": f"final_errors.{part}" for part in "hc"},
    **{
        field.format(product): f"products.{product}.{figure}"
        for figure, field in _PRODUCT_FIELDS.items()
        for product in ("ih", "hh")
    },
}
_LATER_VERSIONS = ("onnxruntime", "fla_core", "transformers", "quantized_engine")
_OTHER_SCAN = "version 1 timed scan in a worker process, after another warm-up"
_OVER_ROUNDED = "version 1 rounded values that transformers keeps in fp32"
_CUT_CALLS = "version 1 cut it into shorter calls"


def migrated(report: Json) -> Json:
    """The fields of a report of version 1, as version 2 has them. Those of version 2 stay as they are."""
    if report["schema_version"] >= 2:
        return report
    rows = report["rows"]
    for number, row in enumerate(rows):
        _gather_maps(row)
        row["not_finite"] = _not_finite(row)
        row["outdated"] = _outdated(row, report)
        row.setdefault("same_as", _same_as(row, rows[:number]))
    for finding in (report.get("gate") or {}).get("findings", ()):
        finding["metric"] = _RENAMED.get(finding.get("metric"), finding.get("metric"))
    environment = report["environment"]
    environment["unrecorded"] = [name for name in _LATER_VERSIONS if name not in environment]
    return report | {"schema_version": 2}


def _gather_maps(row: Json) -> None:
    """Version 1 had the entries of `products` and `final_errors` as fields too, and at first only so."""
    products = row.setdefault("products", {})
    for product in ("ih", "hh"):
        names = {figure: field.format(product) for figure, field in _PRODUCT_FIELDS.items()}
        reading = {figure: row.pop(name) for figure, name in names.items() if name in row}
        if product in products or any(value is not None for value in reading.values()):
            products[product] = products.get(product, {}) | reading

    finals = {part: row.pop(name) for part in "hc" if (name := f"final_{part}_error") in row}
    if "final_errors" not in row and any(error is not None for error in finals.values()):
        row["final_errors"] = dict.fromkeys("hc" if row.get("cell") == "lstm" else "h")
    for part, error in finals.items():
        if error is not None or part in row.get("final_errors", ()):
            row["final_errors"][part] = error

    for name in ("reasons", "reruns"):
        row[name] = {_RENAMED.get(field, field): value for field, value in row.get(name, {}).items()}


def _not_finite(row: Json) -> list[str]:
    """Version 1 wrote null both for these figures and for those that it did not measure."""
    found = [f"corner_errors.{name}" for name, error in row.get("corner_errors", {}).items() if error is None]
    if row["reasons"].get("long_rel_error") == "the outputs of the long episode are not finite":
        found.append("long_rel_error")
    if row.get("served_with"):
        found += [name for name in ("prefill_decode_gap", "handover_error") if row.get(name) is None]
    return found


def _outdated(row: Json, report: Json) -> dict[str, str]:
    cell, backend = row["cell"], row["backend"]
    if backend == "transformers" and row["mode"] in ("fp16", "bf16"):
        held = [name for name, metric in METRICS.items() if metric.baseline]
        return dict.fromkeys([*held, "output_dtype"], _OVER_ROUNDED)
    if not depends_on_call_length(cell, backend, row["mode"]):
        return dict.fromkeys(("forward_ms", "train_ms"), _OTHER_SCAN) if backend == "scan" else {}
    cut = ["long episode"]
    longest_call = SIZES[report["environment"]["device"].partition(":")[0]]["steps"]
    own = (each for each in report["workloads"] if (each["name"], each["cell"]) == (row["workload"], cell))
    if not report["config"]["run"]["grad"] and any(each["steps"] > longest_call for each in own):
        cut.append("rollout")
    return {name: _CUT_CALLS for name, metric in METRICS.items() if metric.measured_on in cut}


def _same_as(row: Json, earlier: list[Json]) -> str | None:
    """The first reports show a shared run only by agreeing in every figure."""

    def figures(of: Json) -> Json:
        return {
            name: value for name, value in of.items() if name not in ("mode", "note", "mismatch", "same_as")
        }

    copied = (other for other in earlier if row.get("rel_error") and figures(other) == figures(row))
    return next((f"{other['backend']} {other['mode']}" for other in copied), None)
