"""Evaluate a lattice map at points and along the rows of a grid.

Everything is three-dimensional here: a 2D map comes as one plane that does not move along the first axis.
"""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel

_ZERO, _ONE = np.float32(0), np.float32(1)


@helper
def cell(x: float, size: int) -> tuple:
    """The cell that holds ``x``, the place within it, and 1 or 0 for whether the field still varies there."""
    last = np.float32(size - 1)
    held = x if x > _ZERO else _ZERO
    held = held if held < last else last
    low = min(np.floor(held), max(last - _ONE, _ZERO))
    return np.int32(low), held - low, _ONE if held == x else _ZERO


@kernel
def upsample_rows(
    field: np.ndarray, scales: np.ndarray, affine: np.ndarray, lacking: int, shape: tuple, first: int, out: np.ndarray
) -> None:
    """Fill the (3, n) ``out`` with ``affine(voxel) + field(voxel)`` for whole rows of a grid, from row ``first`` on.

    The lattice's axes are the grid's: ``scales`` holds the slope and offset from voxel to lattice index along each.
    Two lattice rows are stretched to the grid's width, and each grid row between them is a blend of the two.
    The first ``lacking`` rows of ``out`` are left alone.
    """
    _, height, width = shape
    sizes = field.shape[1:]
    columns, shares = np.empty(width, np.uint32), np.empty(width, np.float32)
    for k in range(width):
        columns[k], shares[k], _ = cell(np.float32(scales[2, 0] * k + scales[2, 1]), sizes[2])
    coarse, stretched = np.zeros(sizes[2] + 1, np.float32), np.empty((2, 3, width), np.float32)
    held = np.full(2, -1)
    for row in range(out.shape[1] // width):
        i, j = divmod(first + row, height)
        plane, x, _ = cell(np.float32(scales[0, 0] * i + scales[0, 1]), sizes[0])
        line, y, _ = cell(np.float32(scales[1, 0] * j + scales[1, 1]), sizes[1])
        for wanted in range(line, line + 2):
            if held[wanted & 1] == i * (sizes[1] + 1) + wanted:
                continue
            held[wanted & 1] = i * (sizes[1] + 1) + wanted
            next_plane, source = min(plane + 1, sizes[0] - 1), min(wanted, sizes[1] - 1)
            for axis in range(lacking, 3):
                for k in range(sizes[2]):
                    low = field[axis, plane, source, k]
                    coarse[k] = low + x * (field[axis, next_plane, source, k] - low)
                slope = np.float32(affine[axis, 2])
                for k in range(width):
                    low, high = coarse[columns[k]], coarse[columns[k] + np.uint32(1)]
                    stretched[wanted & 1, axis, k] = low + shares[k] * (high - low) + slope * np.float32(k)
        for axis in range(lacking, 3):
            origin = np.float32(affine[axis, 0] * i + affine[axis, 1] * j + affine[axis, 3])
            to = np.uint64(row * width)
            for k in range(width):
                low = stretched[line & 1, axis, k]
                out[axis, to + np.uint64(k)] = origin + low + y * (stretched[1 - (line & 1), axis, k] - low)


@kernel
def transform(affine: np.ndarray, points: np.ndarray) -> None:
    """Apply an affine to (3, n) points in place."""
    a, x, y, z = affine.astype(np.float32), points[0], points[1], points[2]
    a0, a1, a2 = (
        (a[0, 0], a[0, 1], a[0, 2], a[0, 3]),
        (a[1, 0], a[1, 1], a[1, 2], a[1, 3]),
        (a[2, 0], a[2, 1], a[2, 2], a[2, 3]),
    )
    for n in range(len(x)):
        p, q, r = x[n], y[n], z[n]
        x[n] = a0[0] * p + a0[1] * q + a0[2] * r + a0[3]
        y[n] = a1[0] * p + a1[1] * q + a1[2] * r + a1[3]
        z[n] = a2[0] * p + a2[1] * q + a2[2] * r + a2[3]


@kernel
def row_plan(before: np.ndarray, after: np.ndarray, field: np.ndarray, shape: tuple) -> tuple:
    """Whether a grid's axes are the lattice's, in any order, and if so the first arguments of ``upsample_rows``."""
    order, scales, affine, parallel = np.zeros(3, np.int64), np.zeros((3, 2)), np.zeros((4, 4)), True
    for axis in range(3):
        reach = np.abs(before[:3, axis])
        order[axis] = reach.argmax()
        scales[axis, 0], scales[axis, 1] = before[order[axis], axis], before[order[axis], 3]
        parallel &= (reach.sum() - reach.max()) * shape[axis] < 1e-4
    for i in range(4):
        for j in range(4):
            for k in range(4):
                affine[i, j] += after[i, k] * before[k, j]
    sizes, lacking = field.shape[1:], 3 - len(field)
    strides, flat = (sizes[1] * sizes[2], sizes[2], 1), field.reshape(len(field), -1)
    turned = np.zeros((3, sizes[order[0]], sizes[order[1]], sizes[order[2]]), np.float32)
    a, b, c = np.uint64(strides[order[0]]), np.uint64(strides[order[1]]), np.uint64(strides[order[2]])
    for part in range(len(field) if parallel else 0):
        for i in range(turned.shape[1]):
            for j in range(turned.shape[2]):
                for k in range(turned.shape[3]):
                    turned[lacking + part, i, j, k] = flat[part, np.uint64(i) * a + np.uint64(j) * b + np.uint64(k) * c]
    linear = after.copy()
    linear[:3, 3] = 0
    transform(linear, turned.reshape(3, -1))
    return parallel, turned, scales, affine
