"""``plain``'s shooting, over the kernels in ``epdiff``."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cpu import epdiff, products
from monai_geoaug.kernels.cpu.arrays import flat
from monai_geoaug.kernels.types import Operators


@functools.lru_cache(maxsize=64)
def _tables(operators: Operators) -> tuple:
    """The operators as ``epdiff.shoot`` reads them."""

    def packed(matrices: Sequence[Tensor]) -> np.ndarray:
        rows = np.zeros((3, max(matrix.numel() for matrix in matrices) + products.SLACK), np.float32)
        for row, matrix in zip(rows[-len(matrices) :], [*matrices[:-1], matrices[-1].T], strict=True):
            row[: matrix.numel()] = flat(matrix, 0)
        return rows

    gains = flat(torch.stack([operators.gain, 1 / operators.root_gain, operators.root_gain]), 1)
    stencil, steps = flat(operators.stencil, 1), np.array(operators.stencil.stride()[1:])
    lattice, band = (1, *operators.stencil.shape[1:])[-3:], (1, *operators.gain.shape)[-3:]
    return (
        packed(operators.analysis),
        packed(operators.synthesis),
        gains,
        stencil,
        steps,
        flat(operators.to_cells, 0),
        lattice,
        band,
    )


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    return epdiff.peak_speed(flat(momentum, 1), _tables(operators))


def _shot(momentum: Tensor, operators: Operators, steps: int, stages: int) -> tuple[Tensor, Tensor, Tensor]:
    """The two results, and the history of either no stages or all."""
    dims, points = len(operators.stencil), operators.stencil.numel() // len(operators.stencil)
    out = np.empty((len(momentum), 2, *operators.stencil.shape), np.float32)
    history = np.empty((len(momentum), stages, 3, dims, points), np.float32)
    for coefficients, state, kept in zip(flat(momentum, 1), out, history, strict=True):
        epdiff.shoot(coefficients, _tables(operators), steps, state.reshape(2, dims, points), kept)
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
        for history, grad in zip(ctx.saved_tensors[0].numpy(), flat(grads, 1), strict=True):
            epdiff.shoot_adjoint(history, _tables(operators), grad)
        with plain.full_precision():
            waves = plain.along_axes(grads[:, 0], [matrix.T for matrix in operators.synthesis])
        return waves / operators.root_gain, None, None


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    if momentum.requires_grad and torch.is_grad_enabled():
        return _Shoot.apply(momentum, operators, steps)
    return _shot(momentum, operators, steps, 0)[:2]
