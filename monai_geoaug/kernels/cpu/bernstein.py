"""Prove that a lattice map does not fold."""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.lanes import LANES, load, load_one, store, zeros

_ALL = (1 << LANES) - 1


@helper
def _padded(field: np.ndarray) -> np.ndarray:
    """The (3, points) field with its faces repeated, and with zeros behind it. A 2D field does not move in depth."""
    dims, depth, height, width = field.shape
    count = (depth + 2) * (height + 2) * (width + 2)
    padded = np.zeros((3, count + LANES + 1), np.float32)
    for part in range(dims):
        to = (part + 3 - dims) * padded.shape[1]
        for i in range(depth + 2):
            for j in range(height + 2):
                at = ((part * depth + min(max(i - 1, 0), depth - 1)) * height + min(max(j - 1, 0), height - 1)) * width
                if at + width + LANES <= field.size:
                    for k in range(0, width, LANES):  # What spills into the next line is written over.
                        store(padded, to + 1 + k, load(field, at + k))
                else:
                    for k in range(width):
                        store(padded, to + 1 + k, load_one(field, at + k))
                store(padded, to, load_one(field, at))
                store(padded, to + width + 1, load_one(field, at + width - 1))
                to += width + 2
    return padded


@helper
def _edge(padded: np.ndarray, cell: int, steps: tuple, axis: int, edge: int) -> tuple:
    """One of the four edges along an axis, of a vector of cells, less the unit step."""
    slow, fast = steps[0 if axis else 1], steps[1 if axis == 2 else 2]
    x, pitch = cell + (edge >> 1) * slow + (edge & 1) * fast, padded.shape[1]
    y, z, step = x + pitch, x + 2 * pitch, steps[axis]
    return (
        load(padded, x + step) - load(padded, x),
        load(padded, y + step) - load(padded, y),
        load(padded, z + step) - load(padded, z),
    )


@helper
def _leaning(padded: np.ndarray, cell: int, steps: tuple, axis: int, gap: float) -> int:
    """A bit for each cell with an edge along this axis whose own component does not exceed its other two by ``gap``."""
    upright = _ALL
    for edge in range(4):
        x, y, z = _edge(padded, cell, steps, axis, edge)
        own, left, right = (x, y, z) if axis == 0 else (y, z, x) if axis == 1 else (z, x, y)
        upright &= own - abs(left) - abs(right) >= gap - 1
    return ~upright


@helper
def _sound(padded: np.ndarray, cell: int, steps: tuple, least: float, sums: np.ndarray) -> int:
    """A bit for each cell in which the determinant's 27 Bernstein coefficients are finite and at least ``least``.

    Each is the mean determinant of some triples of edges, as in ``plain.bernstein_terms``.
    """
    for row in range(27):
        store(sums, row * LANES, zeros())
    for b in range(4):
        p, q, r = _edge(padded, cell, steps, np.int64(1), b)
        for c in range(4):
            s, t, u = _edge(padded, cell, steps, np.int64(2), c)
            x, y, z = (q + 1) * (u + 1) - r * t, r * s - p * (u + 1), p * t - (q + 1) * s
            for a in range(4):
                e, f, g = _edge(padded, cell, steps, np.int64(0), a)
                at = (9 * ((b >> 1) + (c >> 1)) + 3 * ((a >> 1) + (c & 1)) + (a & 1) + (b & 1)) * LANES
                store(sums, at, load(sums, at) + (e + 1) * x + f * y + g * z)
    sound = _ALL
    for row in range(27):
        total, terms = load(sums, row * LANES), 1 << ((row // 9 == 1) + (row // 3 % 3 == 1) + (row % 3 == 1))
        sound &= total + total * 0 >= least * terms  # Infinity becomes NaN, which fails.
    return sound


@kernel
def folds(field: np.ndarray, least: float) -> bool:
    """As ``plain.folds``, for a (dims, *three axes) field.

    If each edge's own component exceeds its other two by ``g``, the determinant is at least ``g ** 3`` (Ostrowski).
    That clears most cells at a glance, and only the rest have their coefficients worked out.
    """
    _, depth, height, width = field.shape
    steps, gap = ((height + 2) * (width + 2), width + 2, 1), np.float32(least ** (1 / 3))
    padded, sums = _padded(field), np.empty((27, LANES), np.float32)
    is_cell = np.zeros(steps[0] + LANES, np.float32)
    for j in range(height + 1):
        for k in range(width + 1):
            store(is_cell, j * steps[1] + k, np.float32(1))
    for i in range(depth + 1 if depth > 1 else 1):
        for n in range(0, (height + 1) * steps[1] - 1, LANES):
            cell, cells = i * steps[0] + n, load(is_cell, n) >= 1
            doubtful = _leaning(padded, cell, steps, np.int64(0), gap) | _leaning(padded, cell, steps, np.int64(1), gap)
            doubtful |= _leaning(padded, cell, steps, np.int64(2), gap)
            if cells & doubtful and cells & ~_sound(padded, cell, steps, least, sums):
                return True
    return False
