"""``plain.sample`` in Triton, for the source whose words start at ``source``. Every address is within the image."""

import triton
import triton.language as tl

from monai_geoaug.kernels.cuda.maps import blend, cell, corners, sizes_at
from monai_geoaug.kernels.cuda.table import FILL, FILL_VALUE, PADDING, REFLECTION, STRIDES


@triton.jit
def widened(values: tl.tensor) -> tl.tensor:
    """Values as floats that hold them exactly, but for the largest 64-bit integers."""
    if values.dtype == tl.bfloat16:  # By its bits, since cards before sm_80 have no instruction for it.
        result = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float32 or values.dtype.primitive_bitwidth < 32:
        result = values.to(tl.float32)
    else:
        result = values.to(tl.float64)
    return result


@triton.jit
def narrowed(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What lies between ``widened`` values, as the nearest value of their dtype. Ties go to the even one."""
    if dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif dtype.is_floating():
        result = values.to(dtype)
    else:
        low = tl.floor(values)
        odd = low != 2 * tl.floor(low * 0.5)
        whole = tl.where((values - low > 0.5) | ((values - low == 0.5) & odd), low + 1, low)
        result = whole.to(dtype)
        if dtype.primitive_bitwidth == 64:  # Widening rounds the largest integers up, out of their range.
            largest: tl.constexpr = dtype.get_int_max_value()
            result = tl.where(whole >= float(largest), tl.full((), largest, dtype), result)
    return result


@triton.jit
def _axis(x: tl.tensor, size: tl.tensor, stride: tl.tensor, padding: tl.tensor, WIDE: tl.constexpr) -> tl.tuple:
    if not WIDE:
        stride = stride.to(tl.int32)
    extent = size.to(tl.float32)
    within = (x >= -0.5) & (x <= extent - 0.5)
    if padding == REFLECTION:
        turns = tl.floor((x + 0.5) / (2 * extent))
        x = extent - 0.5 - tl.abs(x + 0.5 - turns * (2 * extent) - extent)
    low, place = cell(x, size)
    return low, tl.where(size > 1, stride, 0), place, within


@triton.jit
def cells(source: tl.tensor, p: tl.tuple, WIDE: tl.constexpr) -> tl.tuple:
    """Each point's cell: its offset, the steps to its corners, the place in it, if it is not filled, and its index.

    Offsets within one channel have 64 bits only if ``WIDE``.
    """
    sizes, padding = sizes_at(source), tl.load(source + PADDING)
    i, di, x, in_x = _axis(p[0], sizes[0], tl.load(source + STRIDES), padding, WIDE)
    j, dj, y, in_y = _axis(p[1], sizes[1], tl.load(source + STRIDES + 1), padding, WIDE)
    k, dk, z, in_z = _axis(p[2], sizes[2], tl.load(source + STRIDES + 2), padding, WIDE)
    offset = i * di + j * dj + k * dk
    return offset, (di, dj, dk), (x, y, z), tl.where(padding == FILL, in_x & in_y & in_z, True), (i, j, k)


@triton.jit
def fill_value(source: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.load((source + FILL_VALUE).to(like.dtype))


@triton.jit
def nearest(steps: tl.tuple, place: tl.tuple) -> tl.tensor:
    """The offset of each point's nearest voxel within its cell."""
    offset = tl.where(place[0] >= 0.5, steps[0], 0) + tl.where(place[1] >= 0.5, steps[1], 0)
    return offset + tl.where(place[2] >= 0.5, steps[2], 0)


@triton.jit
def bilinear(first: tl.tensor, steps: tl.tuple, place: tl.tuple) -> tl.tensor:
    """The blend of each cell, in the image's dtype."""
    stored, wide = corners(first, steps), ()
    for corner in tl.static_range(8):
        wide += (widened(stored[corner]),)  # type: ignore[assignment]
    blended = blend(wide, place)[0]
    result = narrowed(blended, stored[0].dtype)
    if result.dtype == tl.int64 or result.dtype == tl.uint64:  # A flat region keeps the bits that floats lose.
        exact = tl.load(first + nearest(steps, place))
        result = tl.where(blended == widened(exact), exact, result)
    return result
