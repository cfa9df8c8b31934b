"""The weights of a module in memory. The module is left as it was."""

import copy

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from rnncheck.files.contents import join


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
