"""A module in memory: its weights, and what it knows of an RNN that those do not show."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from rnncheck.cells.gated import BY_TORCH_MODE, CELLS, GRU, LSTM, RNN, RNN_RELU, Gates
from rnncheck.cells.network import Network
from rnncheck.errors import InputError
from rnncheck.formats.modes import MODE_NAMES, mode_of_dtype
from rnncheck.loaders.contents import join


def weights_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with each parametrized weight as the model computes it. Nothing is copied."""
    weights = {
        name: value
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
    }
    for path, module in model.named_modules(remove_duplicate=False):
        if not parametrize.is_parametrized(module):
            continue
        parts = join(path, "parametrizations.")
        weights = {name: value for name, value in weights.items() if not name.startswith(parts)}
        for name, _ in module.get_submodule("parametrizations").named_children():
            weights[join(path, name)] = weight_of(module, name)
    return weights


def weight_of(module: torch.nn.Module, name: str) -> Tensor:
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name).detach()
    # A copy in eval mode: in training, spectral norm updates its buffers and dropout draws.
    with torch.no_grad():
        return copy.deepcopy(module.get_submodule(f"parametrizations.{name}")).eval()().detach()


Recurrent = torch.nn.RNNBase | torch.nn.RNNCellBase

DROPOUT_OFF = "The module has dropout. It was off for the audit, as it is in eval mode."


def cell_of(rnn: Recurrent) -> Gates:
    """The cell that one of torch's modules says it is."""
    if isinstance(rnn, torch.nn.RNNBase):
        return BY_TORCH_MODE[rnn.mode]
    rows = len(weight_of(rnn, "weight_hh"))
    elman = RNN_RELU if getattr(rnn, "nonlinearity", None) == "relu" else RNN
    return {len(cell.gates): cell for cell in (GRU, LSTM)}.get(rows // rnn.hidden_size, elman)


def with_cell(network: Network, cell: Gates) -> Network:
    """The same weights in another cell's equations."""
    return replace(network, layers=tuple(cell.layer(*layer.params.values()) for layer in network.layers))


def _own_mode(module: torch.nn.Module) -> str | None:
    is_ours = any(kind.__module__ == "rnncheck.nn" for kind in type(module).__mro__)
    if is_ours and module.precision != "auto":
        return str(module.precision)
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.ndim > 1}
    return mode_of_dtype(str(dtypes.pop())) if len(dtypes) == 1 else None


def _has_dropout(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.RNNBase) and module.dropout and module.num_layers > 1:
        return True
    return any(
        isinstance(inner, torch.nn.modules.dropout._DropoutNd) and inner.p for inner in module.modules()
    )


@dataclass(frozen=True)
class Traits:
    cell: str
    mode: str | None
    """The precision that the module has of its own."""
    dropout: bool

    def __post_init__(self) -> None:
        if self.cell not in CELLS or self.mode not in (None, *MODE_NAMES):
            raise ValueError(f"unknown cell {self.cell!r} or mode {self.mode!r}")

    @classmethod
    def of(cls, module: torch.nn.Module, cell: Gates) -> "Traits":
        return cls(cell.name, _own_mode(module), _has_dropout(module))

    def given_to(self, network: Network) -> Network:
        """In place of whatever was assumed of `network` from its weights alone."""
        cell = CELLS[self.cell]
        if cell.gates != CELLS[network.recurrence.name].gates:
            raise InputError(f"the recording is damaged: its weights are not those of its {self.cell} cell.")
        return replace(with_cell(network, cell), mode=self.mode, notes=(DROPOUT_OFF,) * self.dropout)
