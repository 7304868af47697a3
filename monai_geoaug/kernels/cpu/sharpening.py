"""Sharpen an image in one pass."""

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels.cpu.arrays import as_array, three_axes
from monai_geoaug.kernels.cpu.jit import helper, kernel


@helper
def _bend(before: float, value: float, after: float) -> float:
    bend = after + before - value - value
    return bend if (before != value) & (after != value) & (abs(bend) < np.inf) else np.float32(0)  # type: ignore[return-value]


@kernel
def _sharpen(out: np.ndarray, values: np.ndarray, amount: float, low: float, high: float) -> None:
    depth, height, width = values.shape
    along = np.zeros(width, np.float32)
    inner = along[1:]
    for i in range(depth):
        for j in range(height):
            row, to = values[i, j], out[i, j]
            back, front = values[max(i - 1, 0), j], values[min(i + 1, depth - 1), j]
            below, above = values[i, max(j - 1, 0)], values[i, min(j + 1, height - 1)]
            middle, following = row[1:], row[2:]
            for k in range(width - 2):
                inner[k] = _bend(row[k], middle[k], following[k])
            for k in range(width):
                own = row[k]
                value = own - amount * (along[k] + _bend(back[k], own, front[k]) + _bend(below[k], own, above[k]))
                to[k] = min(max(value, low), high) if abs(own) < np.inf else own


def _finite_range(values: np.ndarray) -> tuple[np.float32, np.float32]:
    low, high = values.min(), values.max()
    if np.isfinite(low) and np.isfinite(high):
        return low, high
    finite = values[np.isfinite(values)]
    return finite.min(initial=np.inf), finite.max(initial=-np.inf)


def sharpen(values: Tensor, amount: float) -> Tensor:
    result = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    for out, channel in zip(three_axes(result.numpy()), three_axes(as_array(values)), strict=True):
        _sharpen(out, channel, np.float32(amount), *_finite_range(channel))
    return result
