"""What the audit asks of a backend, and what it gets."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch

from rnncheck.cells.gated import Gates, plain_cell
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Recurrence, TorchForm
from rnncheck.cells.stack import Rollout, loop
from rnncheck.formats.flags import has_tf32
from rnncheck.formats.modes import BF16, EAGER, EXACT, MODES, TF32, Arithmetic, Execution, Mode, mode_of_dtype

UPPER_BOUND = "an upper bound, since cuBLAS and cuDNN may skip TF32 at some shapes"


class Unsupported(NotImplementedError):
    """This combination cannot run here. The message says why."""


@dataclass(frozen=True)
class Request:
    """What a backend is asked to compute, and how."""

    mode: Mode
    projection: Mode
    device: torch.device
    network: Network
    """A network like those that will be run, which may have other weights or only its first layer."""
    batch: int
    has_resets: bool = False
    """Whether any falls after step 0. Libraries choose their kernels by this and by the sizes."""
    execution: Execution = EAGER
    state_dtype: str | None = None
    state_every: int = 1
    """The steps from one store of the state to the next."""
    grad: bool = True
    """Whether the audit wants gradients."""
    timed: bool = True
    """False where only the results count. A backend may then launch the same kernels in a quicker way, and
    a call need not wait for the GPU."""

    @property
    def recurrence(self) -> Recurrence:
        return self.network.recurrence

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which torch's own operators are handed weights and inputs."""
        return torch.float32 if self.execution.autocasts else getattr(torch, self.mode.library.format.dtype)

    def arithmetic(self, of_inputs: Arithmetic, of_steps: Arithmetic) -> dict[str, Arithmetic]:
        """By product: one arithmetic for those taken for all steps at once, and one for those in a step."""
        before, within = self.recurrence.input_products, self.recurrence.step_products
        return dict.fromkeys(before, of_inputs) | dict.fromkeys(within, of_steps)

    def need_execution(self, supported: Collection[str], why: str) -> None:
        if self.execution.name not in supported:
            raise Unsupported(f"no {self.execution.name}: {why}")

    def need_hardware(self, *arithmetics: Arithmetic) -> None:
        for arithmetic in arithmetics:
            if self.on_gpu and arithmetic.format in (TF32, BF16) and not has_tf32(self.device):
                raise Unsupported(
                    f"this GPU has no {arithmetic.format.name}: that needs NVIDIA sm_80 or newer"
                )

    def need_plain_cell(self) -> Gates:
        if (cell := plain_cell(self.recurrence)) is None:
            raise Unsupported("it runs only torch's GRU, and its LSTM with no projection")
        return cell


@dataclass(frozen=True)
class Implementation:
    """How one row is computed."""

    rollout: Rollout
    arithmetic: Mapping[str, Arithmetic] = field(default_factory=dict)
    """What each product is set to. Probes check whether it really runs so."""
    dtype: torch.dtype = torch.float32
    tf32: bool = False
    """Whether cuBLAS and cuDNN may use TF32 while it runs."""
    notes: tuple[str, ...] = ()
    emulated: bool = False
    form: TorchForm = loop
    """The plain-torch form that takes the same products, in which `explain` emulates it."""
    chunk: int | None = 1
    """How many steps it works on at once, if that is known. The checks cross two such boundaries."""
    stepwise: bool = False
    """Whether each operation of each step is a call of its own, which rounds to the tensors' dtype."""
    tensor_cores: bool = True
    """False where the products in a step are known to sum in fp32, also for narrower operands."""
    own_projection: bool = True
    """Whether `--projection` can set the input product apart."""
    no_gradients: str | None = None
    """Why it has no backward pass, if it has none."""
    no_initial_state: str | None = None
    """Why it always starts from zeros, if it does."""
    no_final_state: str | None = None
    """Why it returns zeros in place of its final state, if it does."""
    takes_lengths: bool = False
    """Whether it is given a feed's lengths, and ends each row there."""
    is_function: bool = False
    """Whether it is a user's function, which restores the initial state at a reset itself, and has no
    argument for stored states. Those reach it through many short calls."""
    third_party: bool = False
    """Whether it is someone else's code."""
    compiles_kernels: bool = False
    """Whether its first calls fill Triton's cache, which another process can do beforehand."""
    slow_start: bool = False
    """Whether its first call compiles or tunes for minutes."""
    exact_products: str | None = None
    """What a user must do for its products to keep fp32's bits, if choosing a mode does not do that."""
    same_as: Hashable = None
    """Rows that agree in this and in their execution are one computation, which is run once."""

    @property
    def tunes_kernels(self) -> bool:
        """Whether most of the kernels that it compiles are candidates for Triton's autotuner."""
        return self.compiles_kernels and self.slow_start

    @property
    def is_opaque(self) -> bool:
        """Whether it is someone's code of which nothing is known, such as whether it works in chunks."""
        return self.third_party and self.chunk is None and self.form is loop

    @property
    def upper_bound(self) -> bool:
        """Whether it is emulated with TF32 in products for which cuBLAS or cuDNN may skip it."""
        return UPPER_BOUND in self.notes

    @property
    def ran(self) -> str:
        labels = [arithmetic.label for arithmetic in self.arithmetic.values()]
        if not labels:
            return MODES[name].library.label if (name := mode_of_dtype(str(self.dtype))) else EXACT.label
        return labels[0] if labels[0] == labels[-1] else f"{labels[0]} in, {labels[-1]} rec"


Backend = Callable[[Request], Implementation]


def with_one_mode(implementation: Implementation, request: Request) -> Implementation:
    """The implementation of a backend that cannot set its input product apart, with a note if asked to."""
    notes, ran = implementation.notes, request.mode.library
    if request.projection.library != ran:
        notes += (f"cannot set its input product apart, so that ran in {ran.label}",)
    return replace(implementation, notes=notes, own_projection=False)


def substitution(mode: Mode) -> tuple[str, ...]:
    """The note for a row that runs in cuBLAS or cuDNN, where those have no such mode."""
    return (f"has no {mode.name}, so fp32 ran",) if mode.kernel.products > 1 else ()
