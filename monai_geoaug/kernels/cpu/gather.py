"""Read an image at arbitrary points.

Points go in blocks that stay in the first-level cache: one vectorised pass finds their cells, another reads them.
An image is a flat array and a ``layout`` of (channels, *spatial) sizes over strides, so views need no copy. A 2D
image is a volume with one plane.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from monai_geoaug.kernels.cpu import runs
from monai_geoaug.kernels.cpu.jit import helper, instructions, kernel
from monai_geoaug.kernels.cpu.runs import BLOCK, ROW

BORDER, REFLECTION, FILL = range(3)

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@instructions
def prefetch(typing: Any, image: Any, at: Any) -> Any:
    """Ask for ``image[at]`` to be brought into the cache. It is a hint: ``at`` may lie beyond the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.gep(context.make_array(image)(context, builder, arguments[0]).data, [arguments[1]])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(image, at), generate


@helper
def within(x: np.float32, size: np.float32, padding: int) -> np.float32:
    """A coordinate brought between the first and the last voxel of its axis. NaN becomes zero."""
    if padding == REFLECTION:
        turn = x + _HALF - (size + size) * np.floor((x + _HALF) / (size + size))
        x = size - _HALF - abs(turn - size)
    x = x if x > _ZERO else _ZERO
    return x if x < size - _ONE else size - _ONE


@helper
def scratch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Room for a block's cells, for the starts of its runs, and for its fractions."""
    return np.empty(BLOCK, np.uint64), np.empty(BLOCK // 8, np.uint64), np.zeros(3 * ROW, np.float32)


@helper
def place(
    points: np.ndarray, at: int, layout: np.ndarray, padding: int, cells: np.ndarray, fractions: np.ndarray
) -> None:
    """For the points from ``at`` on: the offset of each one's lowest neighbour, and three rows of places in cells."""
    for n in range(len(cells)):
        cells[n] = 0
    for axis in range(3 - len(points), 3):
        row, fraction = points[axis - 3 + len(points), at:], fractions[axis * ROW :]
        size, stride = np.float32(layout[0, axis + 1]), np.uint32(layout[1, axis + 1])
        last_cell = max(size - _ONE - _ONE, _ZERO)
        for n in range(len(cells)):
            x = within(row[n], size, padding)
            low = np.floor(x)
            low = low if low < last_cell else last_cell
            fraction[n] = x - low
            cells[n] += np.uint64(np.uint32(np.int32(low))) * np.uint64(stride)


@helper
def steps_of(layout: np.ndarray) -> tuple[np.uint64, np.uint64, np.uint64]:
    return (
        np.uint64(layout[1, 1] if layout[0, 1] > 1 else 0),
        np.uint64(layout[1, 2] if layout[0, 2] > 1 else 0),
        np.uint64(layout[1, 3] if layout[0, 3] > 1 else 0),
    )


@helper
def lerp(low: float, high: float, fraction: float) -> float:
    return low + fraction * (high - low)


@helper
def pad(points: np.ndarray, at: int, layout: np.ndarray, fill: float, out: np.ndarray) -> None:
    for axis in range(len(points)):
        row, edge = points[axis, at:], np.float32(layout[0, axis + 4 - len(points)]) - _HALF
        for n in range(len(out)):
            out[n] = out[n] if (row[n] >= -_HALF) & (row[n] <= edge) else fill


@helper
def look_ahead(image: np.ndarray, steps: tuple, cell: np.uint64) -> None:
    """Reads that wander between rows defeat the processor's own prefetching, and a large scan then waits for memory."""
    prefetch(image, cell + steps[0] + steps[0] + steps[0])


@helper
def corners_at(image: np.ndarray, at: np.uint64, steps: tuple) -> tuple:
    i, j, k = steps
    near = image[at], image[at + k], image[at + j], image[at + j + k]
    return near + (image[at + i], image[at + i + k], image[at + i + j], image[at + i + j + k])  # noqa: RUF005


@helper
def with_slopes(c: tuple, x: float, y: float, z: float) -> tuple:
    """The interpolant between a cell's corners, and its three derivatives."""
    e0, e1, e2, e3 = c[1] - c[0], c[3] - c[2], c[5] - c[4], c[7] - c[6]
    r0, r2 = c[0] + z * e0, c[4] + z * e2
    near_slope, far_slope = c[2] + z * e1 - r0, c[6] + z * e3 - r2
    near = r0 + y * near_slope
    across = r2 + y * far_slope - near
    near_edge = e0 + y * (e1 - e0)
    along = near_edge + x * (e2 + y * (e3 - e2) - near_edge)
    return near + x * across, across, near_slope + x * (far_slope - near_slope), along


@helper
def _blend_points(image: np.ndarray, steps: tuple, cells: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    x, y, z = fractions, fractions[ROW:], fractions[2 * ROW :]
    for n in range(0 if steps[0] else len(out)):
        c = corners_at(image, cells[n], steps)
        out[n] = lerp(lerp(c[0], c[1], z[n]), lerp(c[2], c[3], z[n]), y[n])
    for n in range(len(out) if steps[0] else 0):
        look_ahead(image, steps, cells[n])
        c = corners_at(image, cells[n], steps)
        near = lerp(lerp(c[0], c[1], z[n]), lerp(c[2], c[3], z[n]), y[n])
        far = lerp(lerp(c[4], c[5], z[n]), lerp(c[6], c[7], z[n]), y[n])
        out[n] = lerp(near, far, x[n])


@helper
def _blend_runs(image: np.ndarray, steps: tuple, block: tuple, out: np.ndarray) -> None:
    cells, starts, fractions = block
    for group in range(BLOCK // 64):
        bits = runs.as_bits(starts, group)
        while bits:
            to, bits = runs.next_bit(bits, group)
            if steps[0]:
                look_ahead(image, steps, cells[to])
                runs.blend(image, cells[to], steps, out, to, fractions)
            else:
                runs.blend(image, cells[to], steps[1:], out, to, fractions)


@kernel
def blend(
    image: np.ndarray, layout: np.ndarray, points: np.ndarray, padding: int, fill: np.ndarray, out: np.ndarray, to: int
) -> None:
    """Interpolate a floating-point image at (dims, n) ``points``, into the (channels, ...) ``out`` from ``to`` on."""
    cells, starts, fractions = block = scratch()
    blended, steps = np.empty(ROW, image.dtype), steps_of(layout)
    for at in range(0, points.shape[1], BLOCK):
        count = min(BLOCK, points.shape[1] - at)
        place(points, at, layout, padding, cells[:count], fractions)
        by_runs = runs.find(cells[:count], layout, len(image), starts)
        for channel in range(layout[0, 0]):
            values, part = image[channel * layout[1, 0] :], out[channel, to + at : to + at + count]
            if by_runs:
                _blend_runs(values, steps, block, blended)
                for n in range(count):
                    part[n] = blended[n]
            else:
                _blend_points(values, steps, cells, fractions, part)
            if padding == FILL:
                pad(points, at, layout, fill[0], part)


@kernel
def slopes(image: np.ndarray, layout: np.ndarray, points: np.ndarray, out: np.ndarray, derivatives: np.ndarray) -> None:
    """As ``plain.slopes``, into (channels, n) values and (channels, 3, n) derivatives."""
    cells, _, fractions = scratch()
    x, y, z, steps = fractions, fractions[ROW:], fractions[2 * ROW :], steps_of(layout)
    for at in range(0, points.shape[1], BLOCK):
        count = min(BLOCK, points.shape[1] - at)
        place(points, at, layout, BORDER, cells[:count], fractions)
        for channel in range(layout[0, 0]):
            values, slope = image[channel * layout[1, 0] :], derivatives[channel]
            part, dx, dy, dz = out[channel, at:], slope[0, at:], slope[1, at:], slope[2, at:]
            for n in range(count):
                part[n], dx[n], dy[n], dz[n] = with_slopes(corners_at(values, cells[n], steps), x[n], y[n], z[n])
            for axis in range(3 - len(points), 3):
                row, part = points[axis - 3 + len(points), at:], slope[axis, at:]
                last = np.float32(layout[0, axis + 1] - 1)
                for n in range(count):
                    part[n] = part[n] if (row[n] >= _ZERO) & (row[n] <= last) else _ZERO
