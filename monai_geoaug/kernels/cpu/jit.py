"""Compile numba kernels so that many processes can share one cache."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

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
    """A function for kernels to call. Keep it in their file: the cache misses edits made elsewhere."""
    return numba.njit(function, forceinline=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """A serial kernel that releases the GIL, compiled at first use and cached where a folder is writable."""
    dispatcher = numba.njit(function, **_OPTIONS)
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
    if not dispatcher.stats.cache_path:
        return dispatcher
    compile_signature = dispatcher.compile

    def compile_alone(signature: Any) -> Any:
        # Processes that write different signatures at once corrupt the cache's index for good.
        with global_compiler_lock, FileLock(Path(dispatcher.stats.cache_path) / "kernels.lock"):
            try:
                return compile_signature(signature)
            except (EOFError, pickle.UnpicklingError):
                dispatcher._cache.flush()
                return compile_signature(signature)

    dispatcher.compile = compile_alone
    return dispatcher
