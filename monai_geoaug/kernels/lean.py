"""Warping on a device in few launches of torch's own operations, for CUDA without Triton and for MPS.

Nothing here waits for the device. Newton's method would, to know when to stop, so an inverse is solved on the host.
Images are gathered by integer index, since ``grid_sample`` would not keep a constant exactly so.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_geoaug.kernels import cpu, plain, transfer
from monai_geoaug.kernels.plain import signed
from monai_geoaug.kernels.types import Accumulate, LatticeMap, Source

_SLAB_BYTES = 1 << 28
_INDEX_BYTES, _COPIES = 256, 16  # What ``plain.sample`` holds for each point, and how many copies of its values.


def _terms(mappings: Sequence[LatticeMap], shape: Sequence[int]) -> list[np.ndarray]:
    """The batch's displacements in the sources' voxels, and then a term for each axis of the output.

    The terms add up to each voxel's place on the lattice, as ``grid_sample`` takes it, and to its place in the
    sources but for the displacement.
    """
    dims, lattice = len(shape), np.max([mapping.displacement.shape[1:] for mapping in mappings], 0)
    to_unit = np.column_stack([np.diag(2 / np.maximum(lattice - 1, 1)), -np.ones(dims)])[::-1]
    fields, matrices = [], []
    for before, displacement, after, _ in mappings:
        field = np.tensordot(after[:-1, :-1].astype(np.float32), displacement.numpy(force=True), 1)
        fields.append(np.pad(field, [(0, 0), *((0, more) for more in lattice - field.shape[1:])], "edge"))
        matrices.append(np.concatenate([to_unit @ before, (after @ before)[:-1]]))
    columns = np.stack(matrices).transpose(2, 0, 1).reshape(dims + 1, len(mappings), 2 * dims, *(1,) * dims)
    terms = [column * axis for column, axis in zip(columns, np.indices(shape, sparse=True), strict=False)]
    return [np.stack(fields), terms[0] + columns[-1], *terms[1:]]


@plain.full_precision()
def _points(field: Tensor, *terms: Tensor) -> Tensor:
    on_lattice, in_sources = functools.reduce(torch.add, terms).chunk(2, 1)
    shifts = functional.grid_sample(field, on_lattice.movedim(1, -1), padding_mode="border", align_corners=True)
    return shifts.add_(in_sources)


class _Bounds(NamedTuple):
    """Limits along each axis of the sources, each (dims, 1, ...)."""

    zero: Tensor
    last: Tensor
    near_face: Tensor
    far_face: Tensor
    size: Tensor
    period: Tensor
    first_cell: Tensor
    last_cell: Tensor

    @staticmethod
    def arrays(shape: Sequence[int]) -> list[np.ndarray]:
        size = np.array(shape, np.int64).reshape(-1, *(1,) * len(shape))
        floats = [0.0 * size, size - 1.0, 0 * size - 0.5, size - 0.5, 1.0 * size, 2.0 * size]
        return [*floats, 0 * size, np.maximum(size - 2, 0)]


class _Cells:
    """The cells around (batch, dims, *shape) points, shared by the sources that are padded alike."""

    def __init__(self, points: Tensor, bounds: _Bounds, *, reflected: bool) -> None:
        if reflected:
            points = bounds.far_face - (points + 0.5).remainder_(bounds.period).sub_(bounds.size).abs_()
        points = points.clamp(bounds.zero, bounds.last)
        self._low = points.long().clamp_(bounds.first_cell, bounds.last_cell)
        self._place = points.sub_(self._low)
        self._offsets: dict[tuple[int, ...], Tensor] = {}

    @functools.cached_property
    def _nearest(self) -> Tensor:
        return self._low + (self._place >= 0.5)

    def _gather(self, values: Tensor, starts: Tensor, *, corners: bool) -> Tensor:
        """(batch, channels, *shape) values of the nearest voxels, or of the corners along leading axes of two."""
        (items, channels, *sizes), (batch_stride, channel_stride, *strides) = values.shape, values.stride()
        if (key := (corners, batch_stride, *strides)) not in self._offsets:
            indices = (self._low if corners else self._nearest).unbind(1)
            self._offsets[key] = starts.add(indices[0], alpha=strides[0])
            for index, stride in zip(indices[1:], strides[1:], strict=True):
                self._offsets[key].add_(index, alpha=stride)
        steps = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=True) if corners]
        span = 1 + (items - 1) * batch_stride + int(np.dot(np.subtract(sizes, 1), strides)) - sum(steps)
        view = values.as_strided((*(2,) * len(steps), channels, span), (*steps, channel_stride, 1))
        return view[..., self._offsets[key]].transpose(len(steps), len(steps) + 1)

    def nearest(self, values: Tensor, starts: Tensor) -> Tensor:
        return self._gather(signed(values), starts, corners=False).view(values.dtype)

    def bilinear(self, values: Tensor, starts: Tensor) -> Tensor:
        blended = self._gather(signed(values), starts, corners=True).view(values.dtype)
        blended = blended.to(plain.blending_dtype(values))
        for place in self._place.to(blended.dtype).split(1, 1):
            blended = torch.lerp(blended[0], blended[1], place)
        return (blended if values.is_floating_point() else blended.round_()).to(values.dtype)


def _in_slabs(source: Source, points: Tensor, copied: Sequence[bool]) -> Tensor:
    """``plain.sample``, for what takes it many temporaries: labels that vote, and integers that floats cannot hold."""
    values = source.values
    out = values.new_empty((*values.shape[:2], *points.shape[2:]))
    count = max(1, _SLAB_BYTES // (_INDEX_BYTES + _COPIES * values.shape[1] * values.element_size()))
    for n, copy in enumerate(copied):
        own = Source(values[n], "nearest" if copy else source.mode, source.padding)
        for slab, part in zip(points[n].flatten(1).split(count, 1), out[n].flatten(1).split(count, 1), strict=True):
            part.copy_(plain.sample(own, slab))
    return out


def warp_batch(
    mappings: Sequence[LatticeMap], shape: Sequence[int], sources: Sequence[Source], copied: Sequence[bool]
) -> list[Tensor]:
    """``kernels.warp_batch``, for maps on the host."""
    solved = any(mapping.inverted and not copy for mapping, copy in zip(mappings, copied, strict=True))
    maps = [np.stack([cpu.map_grid(own, shape).numpy() for own in mappings])] if solved else _terms(mappings, shape)
    items = np.arange(len(mappings), dtype=np.int64).reshape(-1, *(1,) * len(shape))
    arrays = [items * source.values.stride(0) for source in sources]
    arrays += [np.reshape(copied, items.shape)[:, None], *_Bounds.arrays(sources[0].values.shape[2:]), *maps]
    sent = iter(transfer.send(arrays, sources[0].values.device))
    starts, copies = [next(sent) for _ in sources], next(sent)
    bounds = _Bounds(*(next(sent) for _ in _Bounds._fields))
    points = next(sent) if solved else _points(*sent)

    cells = functools.cache(lambda reflected: _Cells(points, bounds, reflected=reflected))
    outside = functools.cache(lambda: (points.clamp(bounds.near_face, bounds.far_face) != points).any(1, keepdim=True))

    def resampled(source: Source, start: Tensor) -> Tensor:
        values, mode, padding, _ = source
        if mode == "label" or (mode == "bilinear" and not values.is_floating_point() and values.element_size() > 2):
            return _in_slabs(source, points, copied)
        own = cells(padding == "reflection")
        if mode == "nearest" or all(copied):
            result = own.nearest(values, start)
        else:
            result = own.bilinear(values, start)
            if any(copied):
                result = _chosen(copies, own.nearest(values, start), result)
        if not isinstance(padding, str):
            fill = torch.tensor([padding], dtype=torch.float64, device="cpu").to(values.dtype)
            signed(result).masked_fill_(outside(), signed(fill).item())
        return result.contiguous()

    def finished(source: Source, result: Tensor) -> Tensor:
        if not source.sharpen:
            return result
        sharp = plain.sharpened(plain.sharpen, result.flatten(0, 1), source.sharpen, source.padding)
        return _chosen(copies, result, sharp.view_as(result)) if any(copied) else sharp.view_as(result)

    return [finished(source, resampled(source, start)) for source, start in zip(sources, starts, strict=True)]


def _chosen(condition: Tensor, one: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, signed(one), signed(other)).view(one.dtype)


def accumulator(mapping: LatticeMap, shape: Sequence[int], device: torch.device) -> Accumulate:
    (points,) = transfer.send([cpu.map_grid(mapping, shape).numpy()], device)
    return functools.partial(plain.accumulate, _sample, points)


def _sample(source: Source, points: Tensor) -> Tensor:
    return _in_slabs(source._replace(values=source.values[None]), points[None], [False])[0]
