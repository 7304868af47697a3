"""The mode ``"label"`` in Triton. ``plain._label`` states the rule."""

import triton
import triton.language as tl

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cuda.maps import blend, sizes_at
from monai_geoaug.kernels.cuda.sampling import nearest, widened

_REACH = tl.constexpr(plain.LABEL_REACH)


@triton.jit
def _same(address: tl.tensor, value: tl.tensor) -> tl.tensor:
    other = tl.load(address)
    return widened(other) == widened(value) if value.dtype == tl.bfloat16 else other == value


@triton.jit
def _ray(low: tl.tensor, place: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """Along one axis: the nearest voxel, and the step from it towards the point."""
    upper = place >= 0.5
    counts = 2 * tl.minimum(place, 1 - place) > longest
    return low + upper.to(tl.int32), tl.where(counts, tl.where(upper, -1, 1), 0)


@triton.jit
def _line(rays: tl.tuple, low: tl.tuple, sizes: tl.tuple, steps: tl.tuple, k: tl.tensor) -> tl.tensor:
    """The offset, from each cell, of the voxel that is ``k`` steps along the ray."""
    offset = tl.full(low[0].shape, 0, steps[0].dtype)
    for axis in tl.static_range(3):
        index = tl.minimum(tl.maximum(rays[axis][0] + k * rays[axis][1], 0), sizes[axis] - 1)
        offset += (index - low[axis]) * steps[axis]
    return offset


@triton.jit
def _support(held: tl.tensor, place: tl.tuple) -> tl.tensor:
    """The multilinear weight of the corners whose bits are set."""
    shares = ()
    for corner in tl.static_range(8):
        shares += (((held >> corner) & 1).to(tl.float32),)  # type: ignore[assignment]
    return blend(shares, place)[0]


@triton.jit
def voted(
    source: tl.tensor,
    first: tl.tensor,
    low: tl.tuple,
    steps: tl.tuple,
    place: tl.tuple,
    channels: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:
    """The offset, from each cell's ``first`` corner, of the one voxel that gives the point all its channels."""
    x, y, z = place
    longest = tl.maximum(tl.maximum(tl.minimum(x, 1 - x), tl.minimum(y, 1 - y)), tl.minimum(z, 1 - z))
    rays, sizes = (_ray(low[0], x, longest), _ray(low[1], y, longest), _ray(low[2], z, longest)), sizes_at(source)
    own, rival = nearest(steps, place), _line(rays, low, sizes, steps, 1)
    held = tl.full(x.shape, 0xFF, tl.int32)
    for channel in range(channels):
        cell = first + channel * stride
        value = tl.load(cell + rival)
        for corner in tl.static_range(8):
            offset = (corner >> 2) * steps[0] + (corner >> 1 & 1) * steps[1] + (corner & 1) * steps[2]
            held &= tl.where(_same(cell + offset, value), 0xFF, 0xFF - (1 << corner))
    own_corner = tl.where(x >= 0.5, 4, 0) + tl.where(y >= 0.5, 2, 0) + tl.where(z >= 0.5, 1, 0)
    wins = (((held >> own_corner) & 1) == 0) & (_support(held, place) > 0.5)
    if tl.max(wins.to(tl.int32), 0) > 0:  # Few blocks hold a point that is outvoted.
        for k in range(-_REACH, _REACH + 1):
            further, like = _line(rays, low, sizes, steps, k), tl.where(k > 0, rival, own)
            for other in range(channels):
                wins &= _same(first + other * stride + further, tl.load(first + other * stride + like))
    return tl.where(wins, rival, own)
