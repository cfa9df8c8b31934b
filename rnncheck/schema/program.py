"""What a recording shows of the user's program: its arithmetic, and whether training replays collection."""

from typing import Literal

from rnncheck.schema.figures import Record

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
