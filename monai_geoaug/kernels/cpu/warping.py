"""``plain``'s lattice maps, over the kernels in ``maps`` and ``inverse``."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels.cpu import gather, inverse, maps, threads
from monai_geoaug.kernels.cpu.arrays import as_array, flat, solid_affine, three_axes
from monai_geoaug.kernels.cpu.sampling import Reader, storage
from monai_geoaug.kernels.types import LatticeMap, Source

_SLAB_VOXELS = 1 << 15  # A slab's coordinates stay in the second-level cache.
_VOXEL_TOLERANCE = 0.03  # Newton's last step may be this long; the error after it is far smaller.
_CELL_TOLERANCE = 1e-3
_NO_FIELD = np.zeros((3, 1, 1, 1), np.float32), np.zeros((3, 2))


def _solid_field(displacement: Tensor) -> np.ndarray:
    field = as_array(displacement)
    if len(field) == 3:
        return field
    solid = np.zeros((3, 1, *field.shape[1:]), np.float32)
    solid[1:, 0] = field
    return solid


def _point_mapper(mapping: LatticeMap, tolerance: float) -> Callable[[np.ndarray, int], None]:
    """A function that sends (3, n) lattice coordinates, in rows of a given width, on through the map in place."""
    field, after = _solid_field(mapping.displacement), solid_affine(mapping.after)
    stored, no_fill = storage(torch.from_numpy(field)), np.zeros(1, np.float32)

    def send(points: np.ndarray, width: int) -> None:
        if mapping.inverted:
            inverse.solve(field, points, width, tolerance)
        else:
            shift = np.empty_like(points)
            gather.blend(*stored, points, gather.BORDER, no_fill, shift, 0)
            points += shift
        maps.transform(after, points)

    return send


def map_points(mapping: LatticeMap, points: Tensor) -> Tensor:
    solid = np.zeros((3, points[0].numel()), np.float32)
    solid[-len(points) :] = flat(points, 1)
    maps.transform(solid_affine(mapping.before), solid)
    _point_mapper(mapping, _CELL_TOLERANCE)(solid, solid.shape[1])
    return torch.from_numpy(solid[-len(points) :]).view(points.shape)


def _row_locator(mapping: LatticeMap, shape: tuple[int, ...]) -> Callable[[int, np.ndarray], None]:
    """A function that fills a (3, n) array with the mapped positions of whole rows, from a given row on."""
    before = solid_affine(mapping.before)
    if not mapping.inverted:
        field = three_axes(as_array(mapping.displacement))
        parallel, *plan = maps.row_plan(before, solid_affine(mapping.after), field, shape)
        if parallel:
            return functools.partial(maps.upsample_rows, *plan, 3 - len(field), shape)
    voxels_per_cell = np.abs(mapping.after[:-1, :-1]).sum(1).max()
    send = _point_mapper(mapping, _VOXEL_TOLERANCE / max(voxels_per_cell, 3.0))

    def locate_rows(first: int, out: np.ndarray) -> None:
        maps.upsample_rows(*_NO_FIELD, before, 0, shape, first, out)
        send(out, shape[2])

    return locate_rows


def sweep(mapping: LatticeMap, shape: Sequence[int], visitors: Sequence[Callable[[np.ndarray, int], None]]) -> None:
    """Show each visitor the mapped (dims, n) positions of a grid's voxels, slab by slab, with the slab's offset."""
    solid = (1, *shape)[-3:]
    locate_rows, rows, width = _row_locator(mapping, solid), solid[0] * solid[1], solid[2]
    slab = max(1, _SLAB_VOXELS // width)

    # A plane too large for the cache is cut into bands, each followed through all planes while its input is at hand.
    stride = solid[1] if solid[1] > slab else rows
    jobs = [
        (first + band, min(slab, stride - band)) for band in range(0, stride, slab) for first in range(0, rows, stride)
    ]

    def work(numbers: Iterator[int]) -> None:
        buffer = np.empty(3 * slab * width, np.float32)
        for first, count in map(jobs.__getitem__, numbers):
            points = buffer[: 3 * count * width].reshape(3, -1)
            locate_rows(first, points)
            for visit in visitors:
                visit(points[-len(shape) :], first * width)

    threads.share(work, range(len(jobs)))


def map_grid(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    out = np.empty((len(shape), math.prod(shape)), np.float32)
    sweep(mapping, shape, [lambda points, to: np.copyto(out[:, to : to + points.shape[1]], points)])
    return torch.from_numpy(out.reshape(len(shape), *shape))


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    readers = [Reader(source, shape) for source in sources]
    sweep(mapping, shape, [reader.read for reader in readers])
    return [reader.result() for reader in readers]
