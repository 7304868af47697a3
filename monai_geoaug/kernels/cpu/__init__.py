"""The tuned CPU kernels behind the same functions as ``plain``: tensors in, numba in between, tensors out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cpu import epdiff, gather, maps, products, threads
from monai_geoaug.kernels.cpu import folds as fold_check
from monai_geoaug.kernels.types import MIN_JACOBIAN, LatticeMap, Operators, Padding, Source

_SLAB_VOXELS = 1 << 15  # A slab's coordinates stay in the second-level cache.
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_VOXEL_TOLERANCE = 0.03  # Newton's last step may be this long; the error after it is far smaller.
_CELL_TOLERANCE = 1e-3


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _flat(tensor: Tensor, lead: int) -> np.ndarray:
    array = _array(tensor)
    return array.reshape(*array.shape[:lead], -1)


def _three_axes(field: np.ndarray) -> np.ndarray:
    return field if field.ndim == 4 else field[:, None]


def _rate_arguments(state: Tensor, velocity: Tensor, stencil: Tensor) -> tuple[np.ndarray, ...]:
    return _flat(state, 3), _flat(velocity, 2), _flat(stencil, 1), np.array(stencil.stride()[1:])


def _rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    out = torch.empty(state.shape, dtype=state.dtype)
    epdiff.rates(*_rate_arguments(state, velocity, stencil), _flat(out, 3))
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
        epdiff.rates_adjoint(*arguments, _flat(grad, 3), _flat(grads[0], 3), _flat(grads[1], 2))
        return *grads, None


def rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    return (_Rates.apply if state.requires_grad else _rates)(state, velocity, stencil)


@functools.lru_cache(maxsize=64)
def _tables(operators: Operators) -> tuple:
    """The operators as ``epdiff.shoot`` reads them."""

    def packed(matrices: Sequence[Tensor]) -> np.ndarray:
        rows = np.zeros((3, max(matrix.numel() for matrix in matrices) + products.SLACK), np.float32)
        for row, matrix in zip(rows[-len(matrices) :], [*matrices[:-1], matrices[-1].T], strict=True):
            row[: matrix.numel()] = _flat(matrix, 0)
        return rows

    gains = _flat(torch.stack([operators.gain, 1 / operators.root_gain, operators.root_gain]), 1)
    stencil, steps = _flat(operators.stencil, 1), np.array(operators.stencil.stride()[1:])
    lattice, band = (1, *operators.stencil.shape[1:])[-3:], (1, *operators.gain.shape)[-3:]
    return (
        packed(operators.analysis),
        packed(operators.synthesis),
        gains,
        stencil,
        steps,
        _flat(operators.to_cells, 0),
        lattice,
        band,
    )


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    return epdiff.peak_speed(_flat(momentum, 1), _tables(operators))


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    if momentum.requires_grad and torch.is_grad_enabled():
        return plain.shoot(momentum, operators, steps, rates)
    out = np.empty((len(momentum), 2, *operators.stencil.shape), np.float32)
    for coefficients, state in zip(_flat(momentum, 1), out, strict=True):
        epdiff.shoot(coefficients, _tables(operators), steps, state.reshape(*state.shape[:2], -1))
    return torch.from_numpy(out[:, 0]), torch.from_numpy(out[:, 1])


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    out = np.empty(inner.shape, np.float32)
    maps.compose(_three_axes(_array(outer)), _three_axes(_array(inner)), _three_axes(out))
    return torch.from_numpy(out)


def regrid(displacement: Tensor, new_to_old: np.ndarray, shape: Sequence[int]) -> Tensor:
    out = np.empty((len(shape), *shape), np.float32)
    maps.regrid(_three_axes(_array(displacement)), np.ascontiguousarray(new_to_old), _three_axes(out))
    return torch.from_numpy(out)


@functools.lru_cache(maxsize=1024)
def _layout(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, np.ndarray]:
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    layout = np.array([sizes, strides])
    return span, layout if len(sizes) == 4 else np.insert(layout, 1, [1, 0], axis=1)


def _storage(values: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A (channels, *spatial) tensor as the flat array and the layout that ``gather`` reads."""
    span, layout = _layout(values.shape, values.stride())
    return values.as_strided((span,), (1,)).numpy(force=True), layout


def _readable(values: Tensor, blended: bool) -> Tensor:
    if not blended:
        return values.detach().view(_SAME_WIDTH[values.element_size()])
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


@functools.lru_cache(maxsize=256)
def _padding(padding: Padding, dtype: torch.dtype, blended: bool) -> tuple[int, np.ndarray]:
    fill = torch.tensor([0 if isinstance(padding, str) else padding], dtype=dtype, device="cpu")
    kind = gather.BORDER if padding == "border" else gather.REFLECTION if padding == "reflection" else gather.FILL
    return kind, _readable(fill, blended).numpy()


class _Reader:
    """One source, ready to be read slab by slab into one output."""

    def __init__(self, source: Source, shape: Sequence[int]) -> None:
        self._dtype, self._shape = source.values.dtype, shape
        self._blended, self._vote = source.mode == "bilinear", source.mode == "label"
        self._image, self._layout = _storage(_readable(source.values, self._blended))
        # numpy asks for huge pages, which makes the first write to a large output much cheaper than torch's.
        self._out = np.empty((self._layout[0, 0], math.prod(shape)), self._image.dtype)
        self._arguments = *_padding(source.padding, self._dtype, self._blended), self._out

    def read(self, points: np.ndarray, to: int) -> None:
        if self._blended:
            gather.blend(self._image, self._layout, points, *self._arguments, to)
        else:
            gather.pick(self._image, self._layout, points, *self._arguments, to, self._vote)

    def result(self) -> Tensor:
        out = torch.from_numpy(self._out.reshape(len(self._out), *self._shape))
        if out.dtype == self._dtype:
            return out
        if not self._blended:
            return out.view(self._dtype)
        return (out if self._dtype.is_floating_point else out.round_()).to(self._dtype)


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    out = points.new_empty((len(values), *points.shape[1:]))
    derivatives = points.new_empty((len(values), 3, *points.shape[1:]))
    gather.slopes(*_storage(values.float()), _flat(points, 1), _flat(out, 1), _flat(derivatives, 2))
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
        differentiable = source[1:] == ("bilinear", "border") and source.values.dtype == torch.float32
        return _Sample.apply(source.values, points) if differentiable else plain.sample(source, points)
    reader = _Reader(source, points.shape[1:])
    reader.read(_flat(points, 1), 0)
    return reader.result()


def _solid_field(displacement: Tensor) -> np.ndarray:
    field = _array(displacement)
    return field if len(field) == 3 else np.concatenate([np.zeros_like(field[:1]), field])[:, None].copy()


def _solid_affine(matrix: np.ndarray) -> np.ndarray:
    solid = np.eye(4)
    solid[-len(matrix) :, -len(matrix) :] = matrix
    return solid


def _point_mapper(mapping: LatticeMap, tolerance: float) -> Callable[[np.ndarray, int], None]:
    """A function that sends (3, n) lattice coordinates, in rows of a given width, on through the map in place."""
    field, after = _solid_field(mapping.displacement), _solid_affine(mapping.after)
    storage, no_fill = _storage(torch.from_numpy(field)), np.zeros(1, np.float32)

    def send(points: np.ndarray, width: int) -> None:
        if mapping.inverted:
            maps.solve(field, points, width, tolerance)
        else:
            shift = np.empty_like(points)
            gather.blend(*storage, points, gather.BORDER, no_fill, shift, 0)
            points += shift
        maps.transform(after, points)

    return send


def map_points(mapping: LatticeMap, points: Tensor) -> Tensor:
    solid = np.zeros((3, points[0].numel()), np.float32)
    solid[-len(points) :] = _flat(points, 1)
    maps.transform(_solid_affine(mapping.before), solid)
    _point_mapper(mapping, _CELL_TOLERANCE)(solid, solid.shape[1])
    return torch.from_numpy(solid[-len(points) :]).view(points.shape)


def _row_locator(mapping: LatticeMap, shape: tuple[int, ...]) -> Callable[[int, np.ndarray], None]:
    """A function that fills a (3, n) array with the mapped positions of whole rows, from a given row on."""
    if not mapping.inverted:
        field, matrices = _three_axes(_array(mapping.displacement)), map(np.ascontiguousarray, mapping[::2])
        parallel, *plan = maps.row_plan(*matrices, field, shape)
        if parallel:
            return functools.partial(maps.upsample_rows, *plan, 3 - len(field), shape)
    before = _solid_affine(mapping.before)
    voxels_per_cell = np.abs(mapping.after[:-1, :-1]).sum(1).max()
    send = _point_mapper(mapping, _VOXEL_TOLERANCE / max(voxels_per_cell, 3.0))

    def locate_rows(first: int, out: np.ndarray) -> None:
        maps.affine_rows(before, shape, first, out)
        send(out, shape[2])

    return locate_rows


def _sweep(mapping: LatticeMap, shape: Sequence[int], visitors: Sequence[Callable[[np.ndarray, int], None]]) -> None:
    """Show each visitor the mapped (dims, n) positions of a grid's voxels, slab by slab, with the slab's offset."""
    solid = (1, *shape)[-3:]
    locate_rows, rows, width = _row_locator(mapping, solid), solid[0] * solid[1], solid[2]
    slab = max(1, _SLAB_VOXELS // width)

    def work(firsts: Iterator[int]) -> None:
        buffer = np.empty(3 * slab * width, np.float32)
        for first in firsts:
            points = buffer[: 3 * min(slab, rows - first) * width].reshape(3, -1)
            locate_rows(first, points)
            for visit in visitors:
                visit(points[-len(shape) :], first * width)

    threads.share(work, range(0, rows, slab))


def locate(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    out = np.empty((len(shape), math.prod(shape)), np.float32)
    _sweep(mapping, shape, [lambda points, to: np.copyto(out[:, to : to + points.shape[1]], points)])
    return torch.from_numpy(out.reshape(len(shape), *shape))


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    readers = [_Reader(source, shape) for source in sources]
    _sweep(mapping, shape, [reader.read for reader in readers])
    return [reader.result() for reader in readers]


@functools.cache
def _bernstein_table() -> tuple[np.ndarray, np.ndarray]:
    terms = plain.bernstein_terms(3)
    return terms.argmax(0).astype(np.uint8), terms.max(0)


def folds(displacement: Tensor) -> Tensor:
    return torch.from_numpy(np.array(fold_check.folds(_solid_field(displacement), *_bernstein_table(), MIN_JACOBIAN)))
