"""Tensors as the contiguous arrays that kernels take."""

import numpy as np
from torch import Tensor


def as_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def flat(tensor: Tensor, lead: int) -> np.ndarray:
    array = as_array(tensor)
    return array.reshape(*array.shape[:lead], -1)


def three_axes(field: np.ndarray) -> np.ndarray:
    return field if field.ndim == 4 else field[:, None]
