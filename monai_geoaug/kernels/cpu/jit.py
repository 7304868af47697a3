"""Compile numba kernels so that many processes can share one cache."""

import contextlib
import functools
import os
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import BaseFileLock, FileLock
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

# Without "nnan" and "ninf": bounds checks must still see a NaN.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz", "arcp", "reassoc"}}

if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compile would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def helper(function: Callable[..., Any]) -> Any:
    """A function that is compiled into the kernels that call it."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def instructions(function: Callable[..., Any]) -> Any:
    """A helper that emits its own LLVM instructions. Its callers leave out the first argument."""
    return intrinsic(function)


@functools.cache
def _sources() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


@functools.cache
def _lock(folder: str, process: int) -> BaseFileLock:
    """One object for each process, so that a kernel can be compiled in the middle of its caller."""
    return FileLock(Path(folder) / "kernels.lock")


def kernel(function: Callable[..., Any]) -> Any:
    """A serial kernel that releases the GIL, compiled at first use and cached where a folder is writable."""
    dispatcher: Any = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    if not dispatcher.stats.cache_path:
        return dispatcher
    # Numba looks only at the kernel's own file, and would miss a change to a helper in another.
    dispatcher._cache._cache_file._source_stamp = _sources()
    compile_signature = dispatcher.compile

    def compile_alone(signature: Any) -> Any:
        # Processes that write different signatures at once corrupt the cache's index for good.
        with global_compiler_lock, _lock(dispatcher.stats.cache_path, os.getpid()):
            try:
                return compile_signature(signature)
            except EOFError, pickle.UnpicklingError:
                dispatcher._cache.flush()
                return compile_signature(signature)

    dispatcher.compile = compile_alone
    return dispatcher
