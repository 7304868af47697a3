"""``plain``'s reading of images at points, over the kernels in ``gather``."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cpu import gather, picking
from monai_geoaug.kernels.cpu.arrays import as_array, flat
from monai_geoaug.kernels.types import Padding, Source

_KERNELS = {"bilinear": gather.blend, "nearest": picking.nearest, "label": picking.label}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.lru_cache(maxsize=1024)
def _layout(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, np.ndarray]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    layout = np.array([sizes, strides])
    return span, layout if len(sizes) == 4 else np.insert(layout, 1, [1, 0], axis=1)


def storage(values: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A (channels, *spatial) tensor as the flat array and the layout that ``gather`` reads."""
    span, layout = _layout(values.shape, values.stride())
    return values.as_strided((span,), (1,)).numpy(force=True), layout


def _readable(values: Tensor, blended: bool) -> Tensor:
    if not blended:
        return values.detach().view(_SAME_WIDTH[values.element_size()])
    return values.to(plain.blending_dtype(values))


@functools.lru_cache(maxsize=256)
def _padding(padding: Padding, dtype: torch.dtype, blended: bool) -> tuple[int, np.ndarray]:
    fill = torch.tensor([0 if isinstance(padding, str) else padding], dtype=dtype, device="cpu")
    kind = gather.BORDER if padding == "border" else gather.REFLECTION if padding == "reflection" else gather.FILL
    return kind, _readable(fill, blended).numpy()


class Reader:
    """One source, ready to be read slab by slab into one output."""

    def __init__(self, source: Source, shape: Sequence[int]) -> None:
        self._dtype, self._shape = source.values.dtype, shape
        self._blended, self._kernel = source.mode == "bilinear", _KERNELS[source.mode]
        values = _readable(source.values, self._blended)
        # A transposed picture is copied more quickly than its cells are compared one by one.
        if source.mode == "label" and len(shape) == 2 and values.stride(2) > 1 and values.shape[1:] == shape:
            values = torch.from_numpy(as_array(values))
        self._image, self._layout = storage(values)
        # numpy asks for huge pages, which makes the first write to a large output much cheaper than torch's.
        self._out = np.empty((self._layout[0, 0], math.prod(shape)), self._image.dtype)
        self._arguments = *_padding(source.padding, self._dtype, self._blended), self._out
        # No float holds every integer of 64 bits.
        too_wide = self._blended and self._dtype in (torch.int64, torch.uint64)
        self._exact = Reader(source._replace(mode="nearest"), shape) if too_wide else None

    def read(self, points: np.ndarray, to: int) -> None:
        if self._exact:
            self._exact.read(points, to)
        self._kernel(self._image, self._layout, points, *self._arguments, to)

    def result(self) -> Tensor:
        out = torch.from_numpy(self._out.reshape(len(self._out), *self._shape))
        if out.dtype == self._dtype:
            return out
        if not self._blended:
            return out.view(self._dtype)
        if self._exact:
            return plain.rounded(out, self._exact.result())
        return (out if self._dtype.is_floating_point else out.round_()).to(self._dtype)


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    out = points.new_empty((len(values), *points.shape[1:]))
    derivatives = points.new_empty((len(values), 3, *points.shape[1:]))
    gather.slopes(*storage(values.float()), flat(points, 1), flat(out, 1), flat(derivatives, 2))
    return out, derivatives[:, -len(points) :]


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, points: Tensor) -> Tensor:
        out, ctx.derivatives = slopes(values, points)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        total = grad[0] * ctx.derivatives[0]
        for channel in range(1, len(grad)):
            total.addcmul_(grad[channel], ctx.derivatives[channel])
        return None, total


def sample(source: Source, points: Tensor) -> Tensor:
    if points.requires_grad:
        differentiable = source[1:3] == ("bilinear", "border") and source.values.dtype == torch.float32
        return _Sample.apply(source.values, points) if differentiable else plain.sample(source, points)
    reader = Reader(source, points.shape[1:])
    reader.read(flat(points, 1), 0)
    return reader.result()
