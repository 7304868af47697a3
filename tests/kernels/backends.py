"""Run what a device would run, on CPU tensors, and count what it would launch."""

import contextlib
import functools
import os

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_geoaug import kernels

TRITON = pytest.param("triton", marks=pytest.mark.triton)
CARD = pytest.param("cuda", marks=pytest.mark.cuda)


def triton_kernels():
    """``kernels.cuda`` as it is built for a card. It is interpreted only within ``interpreted``."""
    os.environ.pop("TRITON_INTERPRET", None)
    pytest.importorskip("triton")
    from monai_geoaug.kernels import cuda

    return cuda


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


@contextlib.contextmanager
def interpreted(block=1 << 14):
    """Send every warp of CPU tensors through Triton's interpreter, and list the kernels that are launched.

    ``TRITON_INTERPRET`` would hold for the whole process, in which other tests compile. Large blocks run faster.
    """
    cuda, launched = triton_kernels(), []
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    def run(kernel, *arguments, **options):
        launched.append(kernel.fn.__name__)
        scope = interpreter._patch_lang(tl.max.fn)  # Triton's own library uses other names for the language.
        try:
            with np.errstate(all="ignore"), torch.utils._python_dispatch._disable_current_modes():
                return _interpreted(kernel.fn).run(*arguments, **options)
        finally:
            scope.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        patch.setattr(JITFunction, "__call__", lambda self, *a, **k: _interpreted(self.fn).rewrite()(*a, **k))
        patch.setattr(cuda, "BLOCKS", dict.fromkeys((False, True), block))
        patch.setattr(kernels, "_device_backend", lambda device: cuda)
        yield launched


@contextlib.contextmanager
def running(backend):
    """The device on which warps take this path: ``"plain"``, ``"lean"``, ``"triton"``, or ``"cuda"`` on a real card."""
    with pytest.MonkeyPatch.context() as patch, interpreted() if backend == "triton" else contextlib.nullcontext():
        if backend == "plain":
            patch.setattr(kernels, "_backend", lambda *tensors: kernels.plain)
        if backend == "lean":
            patch.setattr(kernels, "_device_backend", lambda device: kernels.lean)
        yield torch.device("cuda" if backend == "cuda" else "cpu")


class AsOnACard(TorchDispatchMode):
    """Lists the launches on the meta device, and refuses what it allows but a card or MPS would fail or wait at."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = {tensor.device.type for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        if function is torch.ops.aten._to_copy.default and tensors[0].is_cpu:
            assert kwargs.get("non_blocking") or kwargs.get("device") in (None, torch.device("cpu")), "a blocking copy"
        elif function is torch.ops.aten.copy_.default:
            assert len(places) < 2 or args[2:] == (True,), "a blocking copy"
        else:
            assert len(places) < 2, f"{function} mixes devices"
        result = function(*args, **kwargs)
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        assert all(tensor.dtype != torch.float64 for tensor in made), f"{function} gives float64"
        if made and not function.is_view and "empty" not in function.__name__:
            self.launches.append(function.__name__)
        return result
