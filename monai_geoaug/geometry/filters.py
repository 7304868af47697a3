"""Separable filters, as one matrix for each axis, for ``kernels.along_axes``."""

import functools

import numpy as np
from torch import Tensor

from monai_geoaug import kernels


@functools.lru_cache(maxsize=256)
def _windows(old: int, new: int, sigma: float) -> np.ndarray:
    offsets = ((np.arange(new) + 0.5) * old / new - 0.5)[:, None] - np.arange(old)
    weights = np.exp(-0.5 * np.square(offsets / sigma)) * (np.abs(offsets) <= 3 * sigma + 0.5)
    return weights / weights.sum(1, keepdims=True)


def gaussian_windows(old: int, new: int, sigma: float, like: Tensor) -> Tensor:
    """The (new, old) matrix that averages an axis around ``new`` evenly spread centres. ``sigma`` is in old voxels."""
    return kernels.upload(_windows(old, new, max(float(sigma), 0.1)), like)


def linear_windows(old: int, new: int, like: Tensor) -> Tensor:
    """The (new, old) matrix that interpolates an axis as a lattice map does."""
    centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    return kernels.upload(np.maximum(1 - np.abs(centres[:, None] - np.arange(old)), 0), like)
