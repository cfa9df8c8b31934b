"""Any recurrence with another function in place of one of torch's, such as its sigmoid."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import loop


class OtherActivation(TorchFunctionMode):
    def __init__(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replaced = [getattr(home, name, None) for home in (torch, Tensor, torch.nn.functional)]
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.replaced:
            return self.function(args[0])
        return func(*args, **kwargs or {})

    def loop(self, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        with self:
            return loop(layer, feed)
