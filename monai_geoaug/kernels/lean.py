"""Warping on a device in few launches of torch's own operations, for CUDA without Triton and for MPS.

Nothing here waits for the device. Newton's method would, to know when to stop, so an inverse is solved on the host.
Images are gathered by integer index, since ``grid_sample`` would not keep a constant exactly so.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_geoaug.kernels import cpu, plain, transfer
from monai_geoaug.kernels.plain import signed
from monai_geoaug.kernels.types import Accumulate, LatticeMap, Source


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
    first: Tensor
    last_cell: Tensor
    last_voxel: Tensor

    @staticmethod
    def arrays(shape: Sequence[int]) -> list[np.ndarray]:
        size = np.array(shape, np.int64).reshape(-1, *(1,) * len(shape))
        floats = [0.0 * size, size - 1.0, 0 * size - 0.5, size - 0.5, 1.0 * size, 2.0 * size]
        return [*floats, 0 * size, np.maximum(size - 2, 0), size - 1]


class _Cells:
    """The cells around (batch, dims, *shape) points, shared by the sources that are padded alike.

    Its methods are the modes. Each takes (batch, channels, *spatial) values, and the offset of each item in them.
    """

    def __init__(self, points: Tensor, bounds: _Bounds, *, reflected: bool) -> None:
        if reflected:
            points = bounds.far_face - (points + 0.5).remainder_(bounds.period).sub_(bounds.size).abs_()
        points = points.clamp(bounds.zero, bounds.last)
        self._bounds, self._low = bounds, points.long().clamp_(bounds.first, bounds.last_cell)
        self._place = points.sub_(self._low)
        self._kept: dict[tuple[int, ...], Tensor] = {}

    @functools.cached_property
    def _nearest(self) -> Tensor:
        return self._low + (self._place >= 0.5)

    def _read(self, values: Tensor, starts: Tensor, *, corners: bool) -> Tensor:
        if (key := (corners, values.stride(0), *values.stride()[2:])) not in self._kept:
            self._kept[key] = _offsets(values, starts, self._low if corners else self._nearest)
        return _gather(values, self._kept[key], corners=corners)

    def _blend(self, corners: Tensor) -> Tensor:
        for place in self._place.to(corners.dtype).split(1, 1):
            corners = torch.lerp(corners[0], corners[1], place)
        return corners

    def nearest(self, values: Tensor, starts: Tensor) -> Tensor:
        return self._read(values, starts, corners=False).view(values.dtype)

    def bilinear(self, values: Tensor, starts: Tensor) -> Tensor:
        corners = self._read(values, starts, corners=True).view(values.dtype)
        blended = self._blend(corners.to(plain.blending_dtype(values)))
        if values.is_floating_point():
            return blended.to(values.dtype)
        if values.element_size() > 2:  # Floats may not hold these exactly.
            return plain.rounded(blended, self.nearest(values, starts))
        return blended.round_().to(values.dtype)

    def label(self, values: Tensor, starts: Tensor) -> Tensor:
        """``plain._label`` states the rule."""
        distance = torch.minimum(self._place, 1 - self._place)
        step = torch.where(self._place >= 0.5, -1, 1).mul_(2 * distance > distance.amax(1, keepdim=True))

        def line(k: int) -> Tensor:
            voxels = self._nearest.add(step, alpha=k).clamp_(self._bounds.first, self._bounds.last_voxel)
            return _gather(values, _offsets(values, starts, voxels), corners=False)

        own, rival = self._read(values, starts, corners=False), line(1)
        pairs = zip(values.split(1, 1), rival.split(1, 1), strict=True)  # All channels' corners would be too large.
        held = functools.reduce(torch.logical_and, (self._read(one, starts, corners=True) == its for one, its in pairs))
        wins = self._blend(held.float()) > 0.5
        for k in (*range(-plain.LABEL_REACH, 0), *range(2, plain.LABEL_REACH + 1)):
            wins &= (line(k) == (own if k < 0 else rival)).all(1, keepdim=True)
        return torch.where(wins, rival, own).view(values.dtype)


def _offsets(values: Tensor, starts: Tensor, voxels: Tensor) -> Tensor:
    """Where the (batch, dims, *shape) voxels lie in the memory of the first channel."""
    (first, stride), *others = zip(voxels.unbind(1), values.stride()[2:], strict=True)
    offsets = starts.add(first, alpha=stride)
    for index, stride in others:
        offsets.add_(index, alpha=stride)
    return offsets


def _gather(values: Tensor, offsets: Tensor, *, corners: bool) -> Tensor:
    """(batch, channels, *shape) ``signed`` values at offsets, or their cells' corners along leading axes of two."""
    (items, channels, *sizes), (batch_stride, channel_stride, *strides) = values.shape, values.stride()
    steps = [stride * (size > 1) for size, stride in zip(sizes, strides, strict=True) if corners]
    span = 1 + (items - 1) * batch_stride + int(np.dot(np.subtract(sizes, 1), strides)) - sum(steps)
    view = signed(values).as_strided((*(2,) * len(steps), channels, span), (*steps, channel_stride, 1))
    return view[..., offsets].transpose(len(steps), len(steps) + 1)


def _resample(
    sources: Sequence[Source], copied: Sequence[bool], maps: Sequence[np.ndarray], to_points: Callable[..., Tensor]
) -> list[Tensor]:
    """Read batches at the points that ``to_points`` makes of ``maps``, once those are on the device."""
    shape = sources[0].values.shape[2:]
    items = np.arange(len(copied), dtype=np.int64).reshape(-1, *(1,) * len(shape))
    arrays = [items * source.values.stride(0) for source in sources]
    arrays += [np.reshape(copied, items.shape)[:, None], *_Bounds.arrays(shape), *maps]
    sent = iter(transfer.send(arrays, sources[0].values.device))
    starts, copies = [next(sent) for _ in sources], next(sent)
    bounds = _Bounds(*(next(sent) for _ in _Bounds._fields))
    points = to_points(*sent)

    cells = functools.cache(lambda reflected: _Cells(points, bounds, reflected=reflected))
    outside = functools.cache(lambda: (points.clamp(bounds.near_face, bounds.far_face) != points).any(1, keepdim=True))

    def resampled(source: Source, start: Tensor) -> Tensor:
        values, mode, padding, amount = source
        own, mode = cells(padding == "reflection"), "nearest" if all(copied) else mode
        result = getattr(own, mode)(values, start)
        if any(copied) and mode != "nearest":
            result = _chosen(copies, own.nearest(values, start), result)
        if not isinstance(padding, str):
            fill = torch.tensor([padding], dtype=torch.float64, device="cpu").to(values.dtype)
            signed(result).masked_fill_(outside(), signed(fill).item())
        result = result.contiguous()
        if not amount:
            return result
        sharp = plain.sharpened(plain.sharpen, result.flatten(0, 1), amount, padding).view_as(result)
        return _chosen(copies, result, sharp) if any(copied) else sharp

    return list(map(resampled, sources, starts, strict=True))


def _chosen(condition: Tensor, one: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, signed(one), signed(other)).view(one.dtype)


def warp_batch(
    mappings: Sequence[LatticeMap], shape: Sequence[int], sources: Sequence[Source], copied: Sequence[bool]
) -> list[Tensor]:
    """``kernels.warp_batch``, for maps on the host."""
    if not any(mapping.inverted and not copy for mapping, copy in zip(mappings, copied, strict=True)):
        return _resample(sources, copied, _terms(mappings, shape), _points)
    solved = np.stack([cpu.map_grid(mapping, shape).numpy() for mapping in mappings])
    return _resample(sources, copied, [solved], lambda points: points)


def accumulator(mapping: LatticeMap, shape: Sequence[int], device: torch.device) -> Accumulate:
    (points,) = transfer.send([cpu.map_grid(mapping, shape).numpy()], device)
    return functools.partial(plain.accumulate, _sample, points)


def _sample(source: Source, points: Tensor) -> Tensor:
    return _resample([source._replace(values=source.values[None])], [False], [], lambda: points[None])[0][0]
