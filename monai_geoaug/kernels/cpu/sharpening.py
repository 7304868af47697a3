"""Sharpen an image in one pass."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels.cpu.arrays import as_array, three_axes
from monai_geoaug.kernels.cpu.jit import kernel


@kernel
def _sharpen(out: np.ndarray, values: np.ndarray, amount: float, low: float, high: float) -> None:
    depth, height, width = values.shape
    along = np.zeros(width + 1, np.float32)
    ahead = along[1:]
    for i in range(depth):
        for j in range(height):
            row, to = values[i, j], out[i, j]
            back, front = values[max(i - 1, 0), j], values[min(i + 1, depth - 1), j]
            below, above = values[i, max(j - 1, 0)], values[i, min(j + 1, height - 1)]
            following = row[1:]
            for k in range(width - 1):
                ahead[k] = following[k] - row[k]
            for k in range(width):
                to[k] = (row[k] - back[k]) + (row[k] - front[k])
            # Apart, so that no sum is regrouped and a constant stays exact.
            for k in range(width):
                to[k] += (row[k] - below[k]) + (row[k] - above[k])
            for k in range(width):
                value = row[k] + amount * (to[k] + (along[k] - ahead[k]))
                to[k] = low if value < low else high if value > high else value


def sharpen(values: Tensor, amount: float) -> Tensor:
    result = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    for out, channel in zip(three_axes(result.numpy()), three_axes(as_array(values)), strict=True):
        _sharpen(out, channel, np.float32(amount), channel.min(), channel.max())
    return result
