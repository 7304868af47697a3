"""Sharpening for every dtype and padding, around a kernel that knows only floats."""

from collections.abc import Callable

import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.types import Padding


def any_dtype(sharpen: Callable[[Tensor, float], Tensor], values: Tensor, amount: float, padding: Padding) -> Tensor:
    floats = values if values.is_floating_point() else values.to(plain.blending_dtype(values))
    if isinstance(padding, str):
        result = sharpen(floats, amount)
    else:
        filled = floats == padding
        result = sharpen(floats.masked_fill(filled, torch.nan), amount).masked_fill(filled, padding)
    return result if values.is_floating_point() else plain.rounded(result, values)
