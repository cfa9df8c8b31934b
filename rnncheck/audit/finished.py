"""A row whose usual measurements are done, as later stages get it."""

from collections.abc import Sequence
from dataclasses import dataclass

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.protocol import Backend
from rnncheck.schema.row import Row


@dataclass(frozen=True)
class RowContext:
    row: Row
    case: Case
    box: BlackBox
    first: ReferenceSegment
    """The rollout's first call, with float64's answer."""
    check_inputs: CheckInputs
    """The planted inputs. Its `keep` holds whatever all the rows of the case use."""
    backend: Backend
    audited: Sequence[str]
    """The names of all the backends in the audit."""
    sweeps: bool = False
    """Whether the check of sizes was asked for."""
