"""The report: everything that an audit found, as strict JSON."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

from rnncheck.config.model import SAVED, Config
from rnncheck.schema.figures import LanguageModel, Record
from rnncheck.schema.row import Dynamics, Key, Name, Row

ReplayResult = Literal["same", "rounding", "different"]
Cause = Literal["inputs", "zero_state", "stale_state", "swapped_axes", "order", "reset", "outputs"]


class Setting(Record):
    """The arithmetic that an RNN ran in. Its first three fields name the row that stands for it."""

    backend: str
    mode: str
    execution: str = "eager"
    device: str = "cpu"
    dtype: str = "float32"
    """The weights' dtype."""
    autocast: str | None = None
    """Autocast's dtype, if it was on."""
    matmul_tf32: bool = False
    """Whether torch's flags allowed TF32 in cuBLAS. `cudnn_tf32` says the same of cuDNN's RNNs."""
    cudnn_tf32: bool = False
    compiled: bool = False
    """Whether it was called from code under `torch.compile`."""

    @property
    def row(self) -> tuple[str, str, str]:
        return self.backend, self.mode, self.execution

    @property
    def name(self) -> str:
        """`cudnn tf32`, and the execution unless it is eager: as `--collect` takes it."""
        return " ".join(self.row).removesuffix(" eager")


class Replay(Record):
    """How the first training pass, before any update, compared with the collection that it replays."""

    result: ReplayResult
    steps: int
    """How many steps of the training pass were compared."""
    gap: float | None = None
    """The relative distance of the RNN's outputs in the two phases, over the steps that have a match."""
    ratio_spread: float | None = None
    """What that distance does to PPO's ratio. Unlike a row's, it includes the layers before the RNN."""
    cause: Cause | None = None
    """Why the result is `different`."""
    text: str | None = None
    """Where and why, in words."""
    step: int | None = None
    """With `row`, the collection's first step that training did not reproduce. Both count from 0."""
    row: int | None = None

    @property
    def is_fault(self) -> bool:
        """Whether the training code is wrong. Changed inputs may well be meant."""
        return self.cause not in (None, "inputs")


class Program(Record):
    """How a program ran one of its RNNs."""

    collection: Setting | None = None
    """None if it only trained."""
    training: Setting | None = None
    """None if it never trained."""
    replay: Replay | None = None
    no_head: str | None = None
    """Why the recording has no head for this RNN."""
    from_run: bool = False
    """Whether `rnncheck run` made the recording."""

    @property
    def own(self) -> Setting | None:
        """The setting that it trained in, or ran in if it never trained."""
        return self.training or self.collection

    @property
    def fault(self) -> str | None:
        """The fault of logic in its training pass, in words."""
        return self.replay.text if self.replay and self.replay.is_fault else None


SCHEMA_VERSION = 2


class Environment(Record):
    rnncheck: str
    python: str
    platform: str
    torch: str
    triton: str | None = None
    torchrl: str | None = None
    onnxruntime: str | None = None
    fla_core: str | None = None
    transformers: str | None = None
    quantized_engine: str | None = None
    """The library behind torch's int8 operators, such as `x86` or `qnnpack`."""
    cuda: str | None = None
    cudnn: str | None = None
    driver: str | None = None
    device: str
    """`cpu` or `cuda:N`."""
    gpu: str | None = None
    capability: str | None = None
    memory_bytes: int | None = None
    flags: dict[str, str] = {}
    """torch's effective precision flags, as the caller had them."""
    variables: dict[str, str] = {}
    """The environment variables that affect numerics and are set."""
    unrecorded: list[str] = []
    """The fields that an earlier version did not record, so that null says nothing."""


class Workload(Record):
    """One cell's share of a configured workload. Rows point to it by `workload` and `cell`."""

    name: str
    cell: Name
    batch: int
    steps: int
    input_size: int
    hidden: int
    layers: int
    bidirectional: bool = False
    sizes: dict[str, int] = {}
    """The sizes that only some cells have, such as `heads`. `input_size` and `hidden` are total widths."""
    resets: int
    """How many resets the first draw has."""
    median_episode: int | None = None
    """An episode's median length in steps, beside `longest_episode`. The rollout's ends cut one short."""
    longest_episode: int | None = None
    regime: str | None = None
    """The kind of drawn weights. None for the user's own."""
    weights: str | None = None
    """The name of the user's file or object, as are `module`, `inputs` and `head`."""
    module: str | None = None
    inputs: str | None = None
    head: str | None = None
    draws: int
    interval_over: Literal["weights", "inputs", "none"]
    """What varies behind the intervals: `weights`, `inputs` or `none`."""
    weights_hash: str
    """The SHA-256 of the values, as is `inputs_hash`. Baselines are paired by them."""
    inputs_hash: str
    dynamics: Dynamics | None = None
    """`stable` or `chaotic`. None when the reference is not finite, is all zero or did not run."""
    amplification: float | None = None
    """The perturbed reference's largest error, in units of the fp32 rounding that perturbed it."""
    horizon: int | None = None
    """The step by which the perturbed reference had parted from the true one, if it did."""
    long_steps: int | None = None
    """The long episode's length, if there is one."""
    call_steps: int | None = None
    """The steps in each call to a backend, where one call of all the steps would not fit in memory."""
    long_call_steps: int | None = None
    """The same for the long episode."""
    long_dynamics: Dynamics | None = None
    backends: list[str] | None = None
    """The backends of its rows, where they are not all of the config's. The same holds for `modes`."""
    modes: list[str] | None = None
    replay: ReplayResult | None = None
    """How the recorded training pass compared with collection. None if there was none."""
    program: Program | None = None
    """How the recorded program ran this RNN, with the details of `replay`."""
    notes: list[str] = []
    """How what was audited may differ from what its owner runs."""
    language_model: LanguageModel | None = None
    """The model and the text, in a report of `rnncheck lm`. There `steps` counts the decoded steps."""
    floor_kl: float | None = None
    """The KL that running the whole language model in bf16 causes, with an fp32 state."""

    @property
    def has_weights(self) -> bool:
        """Whether the cell has weights. One with heads has none: its gates and keys are inputs."""
        return "heads" not in self.sizes


class Finding(Record):
    """One reason why a gate did not pass. The fields of a row's key are None if it is about no row."""

    status: Literal["fail", "inconclusive"]
    workload: str | None = None
    cell: str | None = None
    backend: str | None = None
    mode: str | None = None
    execution: str | None = None
    state_dtype: str | None = None
    metric: str | None = None
    """The field that was judged, with its `value` and its `limit`."""
    value: float | str | None = None
    limit: float | str | None = None
    message: str

    @property
    def key(self) -> Key | None:
        return None if self.workload is None else Key(*(getattr(self, name) for name in Key._fields))


class GateResult(Record):
    """What the gate made of a report."""

    status: Literal["pass", "fail", "inconclusive"]
    """`pass`, `fail` or `inconclusive`."""
    checks: int = 0
    """How many comparisons with a threshold or the baseline were decided."""
    findings: list[Finding] = []
    """Why it did not pass, violations first."""
    notes: list[str] = []
    differences: list[str] = []
    """How the baseline's environment differs from this one."""

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "inconclusive": 3}[self.status]


class Conclusion(Record):
    """One thing that the rows show."""

    kind: str
    """The name of what was concluded, which a program can match on."""
    rows: list[Annotated[Key, PlainSerializer(Key._asdict)]] = []
    """The keys of the rows that it is about."""
    text: str
    code: list[str] | None = None
    """Lines to paste."""
    values: dict[str, float | int | str | None] = {}
    """The figures and names behind its text."""


def _as_saved(config: Any) -> Any:
    return Config.model_validate(config, context=SAVED) if isinstance(config, dict) else config


class Report(Record):
    schema_version: int = SCHEMA_VERSION
    created: str
    """When the audit began, in UTC and ISO 8601."""
    complete: bool = True
    """False when the audit was interrupted. Rows that it did not reach are absent."""
    duration_s: float | None = None
    environment: Environment
    config: Annotated[Config, BeforeValidator(_as_saved)]
    """The config, with concrete lists in its matrix and a name for every workload."""
    workloads: list[Workload] = []
    rows: list[Row] = []
    verdict: list[Conclusion] = []
    """What the rows show, the gravest conclusion first."""
    gate: GateResult | None = None
    """The gate's outcome. None until the report has been judged."""

    @property
    def is_sweep(self) -> bool:
        """Whether it has several workloads, so that a row's name must say which it is of."""
        return len({workload.name for workload in self.workloads}) > 1

    def workload_of(self, row: Row | Key) -> Workload:
        return next(w for w in self.workloads if (w.name, w.cell) == (row.workload, row.cell))

    def dynamics_of(self, row: Row) -> Dynamics | None:
        return row.dynamics or self.workload_of(row).dynamics

    def rows_of(self, workload: Workload) -> list[Row]:
        return [row for row in self.rows if row.place == (workload.name, workload.cell)]
