"""``plain``'s operations on whole displacement fields, over the kernels in ``resampling`` and ``bernstein``."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels.cpu import bernstein, resampling, shooting
from monai_geoaug.kernels.cpu.arrays import IDENTITY, as_array, solid_affine, three_axes
from monai_geoaug.kernels.types import MIN_JACOBIAN, Operators

_NO_SHIFTS = np.empty((0, 0, 0, 0), np.float32)


def _composed(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    out = np.empty(inner.shape, np.float32)
    resampling.resample(three_axes(outer), IDENTITY, three_axes(inner), three_axes(out))
    return out


def _regridded(field: np.ndarray, new_to_old: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    out = np.empty((len(shape), *shape), np.float32)
    resampling.resample(three_axes(field), solid_affine(new_to_old), _NO_SHIFTS, three_axes(out))
    return out


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    return torch.from_numpy(_composed(as_array(outer), as_array(inner)))


def regrid(displacement: Tensor, new_to_old: np.ndarray, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(_regridded(as_array(displacement), new_to_old, shape))


def folds(displacement: Tensor) -> Tensor:
    return torch.from_numpy(np.array(bernstein.folds(three_axes(as_array(displacement)), MIN_JACOBIAN)))


def shoot_onto(
    momentum: Tensor,
    operators: Operators,
    steps: Callable[[float], int],
    maps: Tensor | None,
    new_to_old: np.ndarray,
    shape: Sequence[int],
) -> Tensor | None:
    """No tensor is made on the way: each kernel drives torch out of the cache, and a small call then takes long."""
    pair = None if maps is None else as_array(maps)
    field = shooting.inverse_map(momentum, operators, steps)
    if pair is not None:
        field = _composed(pair[0], field)
        field -= three_axes(pair[1])
    field = _regridded(field, new_to_old, shape)
    return None if bernstein.folds(three_axes(field), MIN_JACOBIAN) else torch.from_numpy(field)
