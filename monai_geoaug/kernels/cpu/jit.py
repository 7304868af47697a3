"""Compile numba kernels, and have them ready in loader workers, which start anew in every epoch."""

import contextlib
import os
from collections.abc import Callable
from multiprocessing import forkserver
from typing import Any

import numba
from numba import _dynfunc  # type: ignore[attr-defined]
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from monai_geoaug.kernels.cpu.cache import KernelCache

COMPILED: bool = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
"""Whether the kernels can run: some are LLVM instructions, which ``NUMBA_DISABLE_JIT=1`` cannot interpret."""

# Without "nnan" and "ninf": bounds checks must still see a NaN.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"contract", "nsz", "arcp", "reassoc"},
    "no_cfunc_wrapper": True,
}
_CACHED: list[Any] = []


class _Unfinished(JITCodeLibrary):
    """A helper's instructions. Numba would optimise and assemble them, and then again inside each of its callers."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: None, *others: Any) -> None:
        super().__init__(typing, target, _Unfinished(target.codegen(), "helper"), *others)
        self.state.targetctx.get_executable = self._token

    @staticmethod
    def _token(library: Any, description: Any, environment: Any) -> Any:
        """Numba files a compiled function under its entry point, of which a helper has none."""
        return _dynfunc.make_function(description.lookup_module(), description.qualname, "", 0, environment, ())


def helper(function: Callable[..., Any]) -> Any:
    """A function that is compiled into the kernels that call it. Python must not call it."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return numba.njit(forceinline=True, pipeline_class=_HelperCompiler, **options)(function)


def instructions(function: Callable[..., Any]) -> Any:
    """A helper that emits its own LLVM instructions. Its callers leave out the first argument."""
    return intrinsic(function)


def kernel(function: Callable[..., Any]) -> Any:
    """A serial kernel that releases the GIL, compiled at first use and cached where a folder is writable."""
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    if COMPILED:
        with contextlib.suppress(RuntimeError):
            dispatcher._cache = KernelCache(function)
            _CACHED.append(dispatcher)
    return dispatcher


def _before_fork() -> None:
    """Load what the cache holds, so that children inherit it and need not each load it. Nothing is compiled."""
    # A child forked in the middle of another thread's compile would wait for that thread for ever.
    global_compiler_lock.acquire()
    for dispatcher in _CACHED:
        for compiled in dispatcher._cache.others(dispatcher.targetctx, dispatcher.signatures):
            dispatcher.targetctx.insert_user_function(compiled.entry_point, compiled.fndesc, [compiled.library])
            dispatcher.add_overload(compiled)


def _preload_in_fork_server() -> None:
    """By default the server imports only a script's top level: not a notebook's, nor a module's under ``python -m``."""
    if forkserver._forkserver._preload_modules == ["__main__"]:  # type: ignore[attr-defined]
        forkserver.set_forkserver_preload(["__main__", "monai_geoaug"])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=global_compiler_lock.release, after_in_child=global_compiler_lock.release
    )
    _preload_in_fork_server()
