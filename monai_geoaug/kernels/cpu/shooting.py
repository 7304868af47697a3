"""``plain``'s shooting, over the kernels in ``epdiff``."""

from __future__ import annotations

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


def _rate_arguments(state: Tensor, velocity: Tensor, stencil: Tensor) -> tuple[np.ndarray, ...]:
    return flat(state, 3), flat(velocity, 2), flat(stencil, 1), np.array(stencil.stride()[1:])


def _rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    out = torch.empty(state.shape, dtype=state.dtype)
    epdiff.rates(*_rate_arguments(state, velocity, stencil), flat(out, 3))
    return out


class _Rates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
        ctx.save_for_backward(state, velocity, stencil)
        return _rates(state, velocity, stencil)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        state, velocity, stencil = ctx.saved_tensors
        grads = state.new_zeros(state.shape), velocity.new_empty(velocity.shape)
        arguments = _rate_arguments(state, velocity, stencil)
        epdiff.rates_adjoint(*arguments, flat(grad, 3), flat(grads[0], 3), flat(grads[1], 2))
        return *grads, None


def rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    return (_Rates.apply if state.requires_grad else _rates)(state, velocity, stencil)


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


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    if momentum.requires_grad and torch.is_grad_enabled():
        return plain.shoot(momentum, operators, steps, rates)
    out = np.empty((len(momentum), 2, *operators.stencil.shape), np.float32)
    for coefficients, state in zip(flat(momentum, 1), out, strict=True):
        epdiff.shoot(coefficients, _tables(operators), steps, state.reshape(*state.shape[:2], -1))
    return torch.from_numpy(out[:, 0]), torch.from_numpy(out[:, 1])
