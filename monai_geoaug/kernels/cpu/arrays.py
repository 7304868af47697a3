"""Tensors as the contiguous arrays that kernels take."""

import numpy as np
from torch import Tensor

IDENTITY = np.eye(4)


def as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def flat(tensor: Tensor, lead: int) -> np.ndarray:
    array = as_array(tensor)
    return array.reshape(*array.shape[:lead], -1)


def solid_affine(matrix: np.ndarray) -> np.ndarray:
    solid = IDENTITY.copy()
    solid[-len(matrix) :, -len(matrix) :] = matrix
    return solid


def three_axes(field: np.ndarray) -> np.ndarray:
    return field if field.ndim == 4 else field[:, None]
