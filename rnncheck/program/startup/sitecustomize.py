"""What Python runs before the user's script, and before each process that the script starts.

It imports neither torch nor the recorder: the script may set variables that torch reads at import. Once the
script has imported torch, every call of an RNN and every optimiser step is shown to `program.watch`.
"""

import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

TORCHRL = "torchrl.modules.tensordict_module.rnn"
_HERE = Path(__file__).parent
_REPLACED: list[tuple[Any, str, Any]] = []


def _replace(home: Any, name: str, value: Any) -> None:
    _REPLACED.append((home, name, inspect.getattr_static(home, name)))
    setattr(home, name, value)


@cache
def watcher() -> Any:
    if "rnncheck" not in sys.modules:  # The command's own, which need not be on the script's path.
        spec: Any = importlib.util.spec_from_file_location("rnncheck", _HERE.parents[1] / "__init__.py")
        sys.modules["rnncheck"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["rnncheck"])
    from rnncheck.program.watch import Watcher

    return Watcher(**_OPTIONS)


def _outside_compiled_code(event: str) -> Callable[..., None]:
    """A function that passes its arguments to that method of the watcher, and that torch never compiles."""

    def tell(*arguments: Any) -> None:
        getattr(watcher(), event)(*arguments)
        while watcher().is_done and _REPLACED:  # The rest of the run costs nothing.
            setattr(*_REPLACED.pop())

    # Importing the compiler takes seconds, and a script that has not done so compiles nothing.
    torch = sys.modules["torch"]
    uncompiled = torch._disable_dynamo(tell)
    return lambda *arguments: (uncompiled if "torch._dynamo" in sys.modules else tell)(*arguments)


def watch_torch(torch: Any) -> Any:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    after = _outside_compiled_code("after_module")

    def call(rnn: Any, *args: Any, **kwargs: Any) -> Any:
        output = torch.nn.Module.__call__(rnn, *args, **kwargs)
        after(rnn, args, kwargs, output)
        return output

    compile_ = torch.compile

    @wraps(compile_)
    def compile_with_breaks(*args: Any, **options: Any) -> Any:
        """Reading a cell's call breaks the graph there, which `fullgraph` would turn into an error."""
        return compile_(*args, **options | {"fullgraph": False})

    _replace(torch, "compile", compile_with_breaks)
    _replace(torch.nn.RNNBase, "__call__", call)
    _replace(torch.nn.RNNCellBase, "__call__", call)
    return register_optimizer_step_pre_hook(_outside_compiled_code("before_update"))


def watch_torchrl(rnns: Any) -> None:
    before, after = _outside_compiled_code("before_torchrl"), _outside_compiled_code("after_torchrl")
    plain = rnns.LSTMModule.__call__

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        before(module, args, kwargs)
        output = None
        try:
            output = plain(module, *args, **kwargs)
        finally:
            after(module, args, output)
        return output

    _replace(rnns.LSTMModule, "__call__", call)
    _replace(rnns.GRUModule, "__call__", call)


class _AfterImport:
    """An import hook that hands a module to `action`, once the module has been loaded as usual."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name, self.action, self.is_searching = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), self.action(module))
        return spec


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder) != _HERE]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _OPTIONS = json.loads(os.environ.get("RNNCHECK_RUN", "{}"))
    if _OPTIONS.pop("python", None) == sys.prefix:  # Another Python may lack what the recorder needs.
        _OPTIONS["script"] = os.getpid() if os.getppid() == _OPTIONS["launcher"] else None
        sys.meta_path.insert(0, _AfterImport("torch", watch_torch))
        sys.meta_path.insert(0, _AfterImport(TORCHRL, watch_torchrl))
    _run_the_hidden_sitecustomize()
