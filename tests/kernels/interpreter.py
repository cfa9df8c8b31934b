"""Triton's interpreter, with the programs of a launch running side by side as they do on a GPU.

Left alone it runs them one after another, and a program that waits for a later one never ends.
"""

import inspect
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps

import triton.language as tl
from triton.language import core
from triton.runtime import interpreter


def _sees_language():
    return tl, core


def install():
    builder = interpreter.InterpreterBuilder
    # As in a real launch. The checks would be worked out for every integer sum, and then ignored.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=False)
    local = threading.local()
    builder.grid_idx = property(lambda _: local.index, lambda _, index: setattr(local, "index", index))

    def side_by_side(kernel):
        waiting = []

        def program(index, arguments):
            local.index = index
            kernel(**arguments)

        @wraps(kernel)
        def collect(**arguments):
            waiting.append(local.index)
            if len(waiting) == math.prod(interpreter.interpreter_builder.grid_dim):
                with ThreadPoolExecutor(len(waiting)) as pool:
                    list(pool.map(program, waiting, [arguments] * len(waiting)))

        collect.__signature__ = inspect.signature(kernel)
        return collect

    launch = interpreter.GridExecutor.__call__

    def concurrent_launch(executor, *arguments, **options):
        executor.fn = side_by_side(executor.fn)
        launch(executor, *arguments, **options)

    interpreter.GridExecutor.__call__ = concurrent_launch

    # Each call of a device function patches `triton.language` again, which is slow and races.
    patch_language = interpreter._patch_lang

    def patch_once(function):
        if threading.current_thread() is not threading.main_thread():
            return None
        scope = patch_language(_sees_language)
        # Triton 3.6 cannot make a loop bound of a one-element array under numpy 2.4.
        tl.tensor.__index__ = lambda tensor: tensor.handle.data.item()
        return scope

    interpreter._patch_lang = patch_once
