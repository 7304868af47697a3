"""``plain``'s shooting, over the kernels in ``epdiff``."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cpu import epdiff
from monai_geoaug.kernels.cpu.arrays import as_array, flat
from monai_geoaug.kernels.cpu.lanes import aligned
from monai_geoaug.kernels.cpu.separable import packed
from monai_geoaug.kernels.types import Operators

_NO_HISTORY = np.empty((0, 0, 0), np.float32)
_THREAD = threading.local()


@functools.lru_cache(maxsize=64)
def _tables(operators: Operators) -> tuple:
    """The operators as ``epdiff`` reads them."""
    (dims, *lattice), points = operators.stencil.shape, operators.stencil[0].numel()
    steps = tuple(math.prod(lattice[axis + 1 :]) for axis in range(dims))
    # An odd number of cache lines, so that the rows do not compete for the same cache sets.
    stencil = aligned(1 + dims, ((points + steps[0]) // 16 + 2 | 1) * 16)
    stencil[:] = 0
    stencil[1:, :points] = flat(operators.stencil, 1)
    gains = flat(torch.stack([operators.gain, 1 / operators.root_gain, operators.root_gain]), 1)
    shapes = (1, *lattice)[-3:], (1, *operators.gain.shape)[-3:]
    matrices = packed(operators.analysis), packed(operators.synthesis)
    return *matrices, gains, stencil, steps, flat(operators.to_cells, 0), *shapes


def _work(tables: tuple) -> np.ndarray:
    """This thread's scratch space. It is kept, since new memory takes long to touch for the first time."""
    rows, pitch = epdiff.row_count(len(tables[4])), tables[3].shape[1]
    if len(getattr(_THREAD, "room", ())) < rows * pitch:
        _THREAD.room = aligned(rows * pitch)
    return _THREAD.room[: rows * pitch].reshape(rows, pitch)


def _started(momentum: np.ndarray, tables: tuple, work: np.ndarray) -> float:
    """Make ``work`` ready to shoot a flat momentum, and return its peak speed."""
    return epdiff.shoot(momentum, tables, 0, work, momentum, _NO_HISTORY)


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    tables = _tables(operators)
    work = _work(tables)
    return max((_started(coefficients, tables, work) for coefficients in flat(momentum, 1)), default=0.0)


def inverse_map(momentum: Tensor, operators: Operators, steps: Callable[[float], int]) -> np.ndarray:
    """``shoot``'s second result for one momentum, as (dims, *three axes), in the steps that suit its peak speed."""
    tables, coefficients = _tables(operators), as_array(momentum).ravel()
    work, out = _work(tables), np.empty((len(tables[4]), *tables[6]), np.float32)
    epdiff.shoot(coefficients, tables, steps(_started(coefficients, tables, work)), work, out.ravel(), _NO_HISTORY)
    return out


def _shot(momentum: Tensor, operators: Operators, steps: int, stages: int) -> tuple[Tensor, Tensor, Tensor]:
    """The two results, and the history of either no stages or all."""
    tables = _tables(operators)
    work, out = _work(tables), np.empty((len(momentum), 2, *operators.stencil.shape), np.float32)
    history = aligned(len(out), stages, 1 + 3 * out.shape[2], work.shape[1])
    for coefficients, state, kept in zip(flat(momentum, 1), out, history, strict=True):
        _started(coefficients, tables, work)
        epdiff.shoot(coefficients, tables, steps, work, state.ravel(), kept)
    return torch.from_numpy(out[:, 0]), torch.from_numpy(out[:, 1]), torch.from_numpy(history)


class _Shoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
        final, inverse, history = _shot(momentum, operators, steps, 4 * steps)
        ctx.save_for_backward(history)
        ctx.operators = operators
        return final, inverse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, final: Tensor, inverse: Tensor) -> tuple[Tensor, None, None]:
        operators = ctx.operators
        grads = torch.stack([final, inverse * operators.to_cells], 1).contiguous()
        tables = _tables(operators)
        for history, grad in zip(ctx.saved_tensors[0].numpy(), flat(grads, 1), strict=True):
            epdiff.shoot_adjoint(history, tables, _work(tables), grad)
        with plain.full_precision():
            waves = plain.along_axes(grads[:, 0], [matrix.T for matrix in operators.synthesis])
        return waves / operators.root_gain, None, None


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    if momentum.requires_grad and torch.is_grad_enabled():
        return _Shoot.apply(momentum, operators, steps)
    return _shot(momentum, operators, steps, 0)[:2]
