"""Read an image at arbitrary points.

Points go in blocks that stay in the first-level cache: one vectorised pass finds their cells, another reads them.
An image is a flat array and a ``layout`` of (channels, *spatial) sizes over strides, so views need no copy. A 2D
image is a volume with one plane.
"""

from __future__ import annotations

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel

BORDER, REFLECTION, FILL = range(3)

_BLOCK = 512
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@helper
def _place(
    points: np.ndarray, at: int, layout: np.ndarray, padding: int, cells: np.ndarray, fractions: np.ndarray
) -> None:
    """For the points from ``at`` on: the offset of each one's lowest neighbour, and its place in that cell."""
    for n in range(len(cells)):
        cells[n] = 0
    for axis in range(3 - len(points), 3):
        row, fraction = points[axis - 3 + len(points), at:], fractions[axis]
        size, stride = np.float32(layout[0, axis + 1]), np.uint32(layout[1, axis + 1])
        last, last_cell = size - _ONE, max(size - _ONE - _ONE, _ZERO)
        for n in range(len(cells)):
            x = row[n]
            if padding == REFLECTION:
                turn = x + _HALF - (size + size) * np.floor((x + _HALF) / (size + size))
                x = size - _HALF - abs(turn - size)
            x = x if x > _ZERO else _ZERO
            x = x if x < last else last
            low = np.floor(x)
            low = low if low < last_cell else last_cell
            fraction[n] = x - low
            cells[n] += np.uint64(np.uint32(np.int32(low))) * np.uint64(stride)


@helper
def _steps(layout: np.ndarray) -> tuple[np.uint64, np.uint64, np.uint64]:
    return (
        np.uint64(layout[1, 1] if layout[0, 1] > 1 else 0),
        np.uint64(layout[1, 2] if layout[0, 2] > 1 else 0),
        np.uint64(layout[1, 3] if layout[0, 3] > 1 else 0),
    )


@helper
def _corners(image: np.ndarray, at: np.uint64, steps: tuple) -> tuple:
    i, j, k = steps
    near = image[at], image[at + k], image[at + j], image[at + j + k]
    return near + (image[at + i], image[at + i + k], image[at + i + j], image[at + i + j + k])  # noqa: RUF005


@helper
def _lerp(low: float, high: float, fraction: float) -> float:
    return low + fraction * (high - low)


@helper
def _pad(points: np.ndarray, at: int, layout: np.ndarray, fill: float, out: np.ndarray) -> None:
    for axis in range(len(points)):
        row, edge = points[axis, at:], np.float32(layout[0, axis + 4 - len(points)]) - _HALF
        for n in range(len(out)):
            out[n] = out[n] if (row[n] >= -_HALF) & (row[n] <= edge) else fill


@helper
def _read_bilinear(image: np.ndarray, steps: tuple, cells: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    x, y, z = fractions[0], fractions[1], fractions[2]
    for n in range(len(out)):
        c = _corners(image, cells[n], steps)
        near = _lerp(_lerp(c[0], c[1], z[n]), _lerp(c[2], c[3], z[n]), y[n])
        far = _lerp(_lerp(c[4], c[5], z[n]), _lerp(c[6], c[7], z[n]), y[n])
        out[n] = _lerp(near, far, x[n])


@helper
def _read_nearest(image: np.ndarray, steps: tuple, cells: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    x, y, z, stay = fractions[0], fractions[1], fractions[2], np.uint64(0)
    for n in range(len(out)):
        at = cells[n] + (steps[0] if x[n] >= _HALF else stay) + (steps[1] if y[n] >= _HALF else stay)
        out[n] = image[at + (steps[2] if z[n] >= _HALF else stay)]


@helper
def _support(c: tuple, value: int, x: float, y: float, z: float) -> float:
    """The interpolation weight of the corners that hold ``value``."""
    w = _ONE - z
    a = (w if c[0] == value else _ZERO) + (z if c[1] == value else _ZERO)
    b = (w if c[2] == value else _ZERO) + (z if c[3] == value else _ZERO)
    d = (w if c[4] == value else _ZERO) + (z if c[5] == value else _ZERO)
    e = (w if c[6] == value else _ZERO) + (z if c[7] == value else _ZERO)
    return _lerp(_lerp(a, b, y), _lerp(d, e, y), x)


@helper
def _read_label(image: np.ndarray, steps: tuple, cells: np.ndarray, fractions: np.ndarray, out: np.ndarray) -> None:
    x, y, z = fractions[0], fractions[1], fractions[2]
    for n in range(len(out)):
        c = _corners(image, cells[n], steps)
        best = c[0]
        if (
            (best ^ c[1])
            | (best ^ c[2])
            | (best ^ c[3])
            | (best ^ c[4])
            | (best ^ c[5])
            | (best ^ c[6])
            | (best ^ c[7])
        ):
            most = _ZERO
            for value in c:
                support = _support(c, value, x[n], y[n], z[n])
                best, most = (value, support) if support > most else (best, most)
        out[n] = best


@kernel
def blend(
    image: np.ndarray, layout: np.ndarray, points: np.ndarray, padding: int, fill: np.ndarray, out: np.ndarray, to: int
) -> None:
    """Interpolate a floating-point image at (dims, n) ``points``, into the (channels, ...) ``out`` from ``to`` on."""
    cells, fractions = np.empty(_BLOCK, np.uint64), np.zeros((3, _BLOCK), np.float32)
    for at in range(0, points.shape[1], _BLOCK):
        count = min(_BLOCK, points.shape[1] - at)
        _place(points, at, layout, padding, cells[:count], fractions)
        for channel in range(layout[0, 0]):
            part = out[channel, to + at : to + at + count]
            _read_bilinear(image[channel * layout[1, 0] :], _steps(layout), cells, fractions, part)
            if padding == FILL:
                _pad(points, at, layout, fill[0], part)


@kernel
def pick(
    image: np.ndarray,
    layout: np.ndarray,
    points: np.ndarray,
    padding: int,
    fill: np.ndarray,
    out: np.ndarray,
    to: int,
    vote: bool,
) -> None:
    """As ``blend``, but copy the nearest value or the one with most weight. Any dtype comes viewed as integers."""
    cells, fractions = np.empty(_BLOCK, np.uint64), np.zeros((3, _BLOCK), np.float32)
    for at in range(0, points.shape[1], _BLOCK):
        count = min(_BLOCK, points.shape[1] - at)
        _place(points, at, layout, padding, cells[:count], fractions)
        for channel in range(layout[0, 0]):
            part = out[channel, to + at : to + at + count]
            if vote:
                _read_label(image[channel * layout[1, 0] :], _steps(layout), cells, fractions, part)
            else:
                _read_nearest(image[channel * layout[1, 0] :], _steps(layout), cells, fractions, part)
            if padding == FILL:
                _pad(points, at, layout, fill[0], part)


@kernel
def slopes(image: np.ndarray, layout: np.ndarray, points: np.ndarray, out: np.ndarray, derivatives: np.ndarray) -> None:
    """As ``plain.slopes``, into (channels, n) values and (channels, 3, n) derivatives."""
    cells, fractions = np.empty(_BLOCK, np.uint64), np.zeros((3, _BLOCK), np.float32)
    x, y, z, steps = fractions[0], fractions[1], fractions[2], _steps(layout)
    for at in range(0, points.shape[1], _BLOCK):
        count = min(_BLOCK, points.shape[1] - at)
        _place(points, at, layout, BORDER, cells[:count], fractions)
        for channel in range(layout[0, 0]):
            values, slope = image[channel * layout[1, 0] :], derivatives[channel]
            part, dx, dy, dz = out[channel, at:], slope[0, at:], slope[1, at:], slope[2, at:]
            for n in range(count):
                c = _corners(values, cells[n], steps)
                e0, e1, e2, e3 = c[1] - c[0], c[3] - c[2], c[5] - c[4], c[7] - c[6]
                r0, r1, r2, r3 = c[0] + z[n] * e0, c[2] + z[n] * e1, c[4] + z[n] * e2, c[6] + z[n] * e3
                near, far = _lerp(r0, r1, y[n]), _lerp(r2, r3, y[n])
                part[n], dx[n] = _lerp(near, far, x[n]), far - near
                dy[n] = _lerp(r1 - r0, r3 - r2, x[n])
                dz[n] = _lerp(_lerp(e0, e1, y[n]), _lerp(e2, e3, y[n]), x[n])
            for axis in range(3 - len(points), 3):
                row, part = points[axis - 3 + len(points), at:], slope[axis, at:]
                last = np.float32(layout[0, axis + 1] - 1)
                for n in range(count):
                    part[n] = part[n] if (row[n] >= _ZERO) & (row[n] <= last) else _ZERO
