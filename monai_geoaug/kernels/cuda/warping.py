"""The Triton kernels. Each program takes ``BLOCK`` consecutive voxels of one item's contiguous output."""

import triton
import triton.language as tl

from monai_geoaug.kernels.cuda.labels import voted
from monai_geoaug.kernels.cuda.maps import map_points, sizes_at
from monai_geoaug.kernels.cuda.sampling import bilinear, cells, fill_value, narrowed, nearest, widened
from monai_geoaug.kernels.cuda.table import (
    BATCH_STRIDE,
    CHANNEL_STRIDE,
    CHANNELS,
    COPIED,
    FILL,
    HEADER_WORDS,
    ITEM_WORDS,
    PADDING,
    PROGRAMS,
    RANGES,
    SHARPEN,
    SOURCE_WORDS,
)

NEAREST, LABEL, BILINEAR, SHARPENED = map(tl.constexpr, range(4))


@triton.jit
def _share(table: tl.tensor, SOURCES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's item, its words and its voxels. Lanes past the end repeat the last voxel, and are not ``live``."""
    sizes, programs = sizes_at(table), tl.load(table + PROGRAMS).to(tl.int32)
    count = sizes[0].to(tl.int64) * sizes[1] * sizes[2]
    number = (tl.program_id(0) // programs).to(tl.int64)
    start, lane = (tl.program_id(0) % programs).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    last = tl.minimum(count - 1 - start, BLOCK).to(tl.int32)
    # Only the block's first voxel takes 64-bit divisions, which are slow.
    row = start // sizes[2]
    plane = row // sizes[1]
    k = (start - row * sizes[2]).to(tl.int32) + tl.minimum(lane, last)
    j = (row - plane * sizes[1]).to(tl.int32) + k // sizes[2]
    voxel = plane.to(tl.int32) + j // sizes[1], j % sizes[1], k % sizes[2]
    item = table + HEADER_WORDS + SOURCES * SOURCE_WORDS + number * ITEM_WORDS
    return number, item, voxel, (start + lane, count, lane <= last)


@triton.jit
def _detail(values: tl.tensor, source: tl.tensor, like: tl.tensor) -> tl.tuple:
    """``widened`` results, and which of them sharpening may use: those that are finite and are not the fill value."""
    wide = widened(values)
    fill = tl.where(tl.load(source + PADDING) == FILL, widened(fill_value(source, like)), float("inf"))
    return wide, (tl.abs(wide) < float("inf")) & (wide != fill)


@triton.jit
def _range(table: tl.tensor, source: tl.tensor, number: tl.tensor, channel: tl.tensor) -> tl.tensor:
    words = table + tl.load(source + RANGES) + 2 * (number * tl.load(source + CHANNELS) + channel)
    return words.to(tl.pointer_type(tl.float64))


@triton.jit
def _resample(
    table: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    copied: tl.tensor,
    points: tl.tuple,
    span: tl.tuple,
    MODE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    at, count, live = span
    channels, stride = tl.load(source + CHANNELS).to(tl.int32), tl.load(source + CHANNEL_STRIDE)
    offset, steps, place, kept, low = cells(source, points, WIDE)
    first = values + number * tl.load(source + BATCH_STRIDE) + offset
    to, fill = out + number * channels * count + at, fill_value(source, values)
    corner = nearest(steps, place)
    if MODE == LABEL:  # noqa: SIM102 (one test is made in compiling, the other in running)
        if copied == 0:
            corner = voted(source, first, low, steps, place, channels, stride)
    for channel in range(channels):
        if MODE < BILINEAR:  # noqa: SIM114
            result = tl.load(first + channel * stride + corner)
        elif copied != 0:
            result = tl.load(first + channel * stride + corner)
        else:
            result = bilinear(first + channel * stride, steps, place)
        result = tl.where(kept, result, fill)
        tl.store(to + channel * count, result, live)
        if MODE == SHARPENED:
            wide, usable = _detail(result, source, values)
            bounds = _range(table, source, number, channel)
            tl.atomic_min(bounds, tl.min(tl.where(usable, wide, float("inf")), 0).to(tl.float64), sem="relaxed")
            tl.atomic_max(bounds + 1, tl.max(tl.where(usable, wide, -float("inf")), 0).to(tl.float64), sem="relaxed")


@triton.jit
def warp(
    table: tl.tensor,
    sources: tl.tuple,
    outs: tl.tuple,
    MODES: tl.constexpr,
    INVERTED: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Map each voxel once, and read every source there. Sources that are to be sharpened leave their ranges."""
    number, item, voxel, span = _share(table, len(sources), BLOCK)
    points, copied = map_points(table, item, voxel, INVERTED), tl.load(item + COPIED)
    for n in tl.static_range(len(sources)):
        source = table + HEADER_WORDS + n * SOURCE_WORDS
        _resample(table, source, sources[n], outs[n], number, copied, points, span, MODES[n], WIDE)


@triton.jit
def _neighbour(
    table: tl.tensor,
    item: tl.tensor,
    source: tl.tensor,
    plane: tl.tensor,
    voxel: tl.tuple,
    INVERTED: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    offset, steps, place, kept, low = cells(source, map_points(table, item, voxel, INVERTED), WIDE)  # noqa: RUF059
    wide, usable = _detail(bilinear(plane + offset, steps, place), source, plane)
    return wide, usable & kept


@triton.jit
def _sharpen(
    table: tl.tensor,
    source: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    number: tl.tensor,
    item: tl.tensor,
    voxel: tl.tuple,
    span: tl.tuple,
    INVERTED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    at, count, live = span
    channels, amount = tl.load(source + CHANNELS), tl.load((source + SHARPEN).to(tl.pointer_type(tl.float64)))
    for channel in range(channels.to(tl.int32)):
        plane = values + number * tl.load(source + BATCH_STRIDE) + channel * tl.load(source + CHANNEL_STRIDE)
        to = out + (number * channels + channel) * count + at
        own, usable = _detail(tl.load(to, live), source, values)
        result = own
        for axis in range(3):
            size = tl.load(table + axis).to(tl.int32)
            if size > 2:
                i, j, k = tl.where(axis == 0, 1, 0), tl.where(axis == 1, 1, 0), tl.where(axis == 2, 1, 0)
                along = voxel[0] * i + voxel[1] * j + voxel[2] * k
                counts, bend = (along > 0) & (along < size - 1), tl.full(own.shape, 0, own.dtype)
                for side in range(-1, 2, 2):
                    beside = voxel[0] + side * i, voxel[1] + side * j, voxel[2] + side * k
                    other, valid = _neighbour(table, item, source, plane, beside, INVERTED, WIDE)
                    counts &= valid & (other != own)
                    bend += other - own
                result -= tl.where(counts & (tl.abs(bend) < float("inf")), amount.to(own.dtype) * bend, 0.0)
        bounds = _range(table, source, number, channel)
        result = tl.minimum(tl.maximum(result, tl.load(bounds).to(own.dtype)), tl.load(bounds + 1).to(own.dtype))
        tl.store(to, narrowed(result, out.dtype.element_ty), live & usable & (result != own))


@triton.jit
def sharpen(
    table: tl.tensor,
    sources: tl.tuple,
    outs: tl.tuple,
    MODES: tl.constexpr,
    INVERTED: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sharpen what ``warp`` wrote, in place. A voxel's neighbours are resampled anew, as others are changing them."""
    number, item, voxel, span = _share(table, len(sources), BLOCK)
    if tl.load(item + COPIED) == 0:
        for n in tl.static_range(len(sources)):
            if MODES[n] == SHARPENED:
                source = table + HEADER_WORDS + n * SOURCE_WORDS
                _sharpen(table, source, sources[n], outs[n], number, item, voxel, span, INVERTED, WIDE)


@triton.jit(do_not_specialize_on_alignment=["values", "total", "weight"])  # They are slices of a few classes.
def accumulate(
    table: tl.tensor,
    values: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    INVERTED: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add the warped ``values`` to ``total`` and one to ``weight``, if there is one, wherever they are not filled."""
    number, item, voxel, span = _share(table, 1, BLOCK)  # noqa: RUF059
    at, count, live = span
    source = table + HEADER_WORDS
    offset, steps, place, kept, low = cells(source, map_points(table, item, voxel, INVERTED), WIDE)  # noqa: RUF059
    seen, stride = live & kept, tl.load(source + CHANNEL_STRIDE)
    for channel in range(tl.load(source + CHANNELS).to(tl.int32)):
        to = total + channel * count + at
        tl.store(to, tl.load(to, seen) + bilinear(values + channel * stride + offset, steps, place), seen)
    if weight is not None:
        tl.store(weight + at, tl.load(weight + at, seen) + 1, seen)
