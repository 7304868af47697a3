"""Evaluate a lattice map, or its inverse, at points and along the rows of a grid.

Everything is three-dimensional here: a 2D map comes as one plane that does not move along the first axis.
"""

from __future__ import annotations

import numpy as np

from monai_geoaug.kernels.cpu import gather
from monai_geoaug.kernels.cpu.jit import helper, kernel

_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
_NEWTON_STEPS = 60
_RUN = 80  # Points that take a step together. Its rows of scratch space must not be a power of two apart.


@helper
def _cell(x: float, size: int) -> tuple:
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
        columns[k], shares[k], _ = _cell(np.float32(scales[2, 0] * k + scales[2, 1]), sizes[2])
    coarse, stretched = np.zeros(sizes[2] + 1, np.float32), np.empty((2, 3, width), np.float32)
    held = np.full(2, -1)
    for row in range(out.shape[1] // width):
        i, j = divmod(first + row, height)
        plane, x, _ = _cell(np.float32(scales[0, 0] * i + scales[0, 1]), sizes[0])
        line, y, _ = _cell(np.float32(scales[1, 0] * j + scales[1, 1]), sizes[1])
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
def affine_rows(affine: np.ndarray, shape: tuple, first: int, out: np.ndarray) -> None:
    """Fill the (3, n) ``out`` with ``affine(voxel)`` for whole rows of a grid, from row ``first`` on."""
    _, height, width = shape
    for row in range(out.shape[1] // width):
        i, j = divmod(first + row, height)
        for axis in range(3):
            origin = np.float32(affine[axis, 0] * i + affine[axis, 1] * j + affine[axis, 3])
            slope, to = np.float32(affine[axis, 2]), np.uint64(row * width)
            for k in range(width):
                out[axis, to + np.uint64(k)] = origin + slope * np.float32(k)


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


@helper
def _read(field: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    """Interpolate a (dims, *three axes) field at (dims, n) points."""
    dims, depth, height, width = field.shape
    layout = np.array([[dims, depth, height, width], [depth * height * width, height * width, width, 1]])
    gather.blend(field.reshape(-1), layout, points, np.int64(gather.BORDER), np.zeros(1, np.float32), out, np.int64(0))


@kernel
def compose(outer: np.ndarray, inner: np.ndarray, out: np.ndarray) -> None:
    """As ``plain.compose``, for (dims, *three axes) fields."""
    dims, count = len(inner), inner[0].size
    points, shifts, result = np.empty((3, count), np.float32), inner.reshape(-1), out.reshape(-1)
    affine_rows(np.eye(4), inner.shape[1:], np.int64(0), points)
    moved = points[3 - dims :].reshape(-1)
    for n in range(len(moved)):
        moved[n] += shifts[n]
    _read(outer, points[3 - dims :], out.reshape(dims, count))
    for n in range(len(moved)):
        result[n] += shifts[n]


@helper
def _solid(matrix: np.ndarray) -> np.ndarray:
    solid, lacking = np.eye(4), 4 - len(matrix)
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            solid[lacking + i, lacking + j] = matrix[i, j]
    return solid


@kernel
def regrid(field: np.ndarray, new_to_old: np.ndarray, out: np.ndarray) -> None:
    """As ``plain.regrid``, for (dims, *three axes) fields."""
    dims, count, a = len(field), out[0].size, _solid(new_to_old)
    points, shifts, back = np.empty((3, count), np.float32), np.zeros((3, count), np.float32), np.zeros((4, 4))
    affine_rows(a, out.shape[1:], np.int64(0), points)
    _read(field, points[3 - dims :], shifts[3 - dims :])
    for i in range(3):
        for j in range(3):
            p, q, r, s = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
            back[j, i] = a[p, r] * a[q, s] - a[p, s] * a[q, r]
    transform(back / (a[0, 0] * back[0, 0] + a[0, 1] * back[1, 0] + a[0, 2] * back[2, 0]), shifts)
    result, source = out.reshape(-1), shifts[3 - dims :].reshape(-1)
    for n in range(len(result)):
        result[n] = source[n]


@kernel
def row_plan(before: np.ndarray, after: np.ndarray, field: np.ndarray, shape: tuple) -> tuple:
    """Whether a grid's axes are the lattice's, in any order, and if so the first arguments of ``upsample_rows``."""
    before, after, lacking = _solid(before), _solid(after), 3 - len(field)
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
    sizes = field.shape[1:]
    strides, flat = (sizes[1] * sizes[2], sizes[2], 1), field.reshape(len(field), -1)
    turned = np.zeros((3, sizes[order[0]], sizes[order[1]], sizes[order[2]]), np.float32)
    a, b, c = np.uint64(strides[order[0]]), np.uint64(strides[order[1]]), np.uint64(strides[order[2]])
    for part in range(len(field) if parallel else 0):
        for i in range(turned.shape[1]):
            for j in range(turned.shape[2]):
                for k in range(turned.shape[3]):
                    turned[lacking + part, i, j, k] = flat[part, np.uint64(i) * a + np.uint64(j) * b + np.uint64(k) * c]
    after[:3, 3] = 0
    transform(after, turned.reshape(3, -1))
    return parallel, turned, scales, affine


@helper
def _eight(flat: np.ndarray, at: int, steps: tuple) -> tuple:
    """One component of a field at the corners of a cell."""
    i, j, k = steps
    near = flat[at], flat[at + k], flat[at + j], flat[at + j + k]
    return near + (flat[at + i], flat[at + i + k], flat[at + i + j], flat[at + i + j + k])  # noqa: RUF005


@helper
def _component(c: tuple, x: float, y: float, z: float) -> tuple:
    """One component of the field within a cell, and its three derivatives."""
    e0, e1, e2, e3 = c[1] - c[0], c[3] - c[2], c[5] - c[4], c[7] - c[6]
    r0, r2 = c[0] + z * e0, c[4] + z * e2
    near_slope, far_slope = c[2] + z * e1 - r0, c[6] + z * e3 - r2
    near = r0 + y * near_slope
    across = r2 + y * far_slope - near
    near_edge = e0 + y * (e1 - e0)
    along = near_edge + x * (e2 + y * (e3 - e2) - near_edge)
    return near + x * across, across, near_slope + x * (far_slope - near_slope), along


@helper
def _offset(sizes: tuple, p: tuple) -> np.uint32:
    return np.uint32(
        (_cell(p[0], sizes[0])[0] * sizes[1] + _cell(p[1], sizes[1])[0]) * sizes[2] + _cell(p[2], sizes[2])[0]
    )


@helper
def _corners(flat: np.ndarray, at: int, steps: tuple, volume: int) -> tuple:
    return _eight(flat, at, steps), _eight(flat, at + volume, steps), _eight(flat, at + volume + volume, steps)


@helper
def _newton(flat: np.ndarray, sizes: tuple, steps: tuple, p: tuple, goal: tuple) -> tuple:
    return _step(_corners(flat, np.uint64(_offset(sizes, p)), steps, np.uint64(len(flat) // 3)), sizes, p, goal)


@helper
def _step(corners: tuple, sizes: tuple, p: tuple, goal: tuple) -> tuple:
    """The Newton step from ``p`` towards the point that the map sends to ``goal``, and the squared miss at ``p``."""
    _, x, in_x = _cell(p[0], sizes[0])
    _, y, in_y = _cell(p[1], sizes[1])
    _, z, in_z = _cell(p[2], sizes[2])
    u, a0, a1, a2 = _component(corners[0], x, y, z)
    v, b0, b1, b2 = _component(corners[1], x, y, z)
    w, c0, c1, c2 = _component(corners[2], x, y, z)
    a0, a1, a2 = a0 * in_x + _ONE, a1 * in_y, a2 * in_z
    b0, b1, b2 = b0 * in_x, b1 * in_y + _ONE, b2 * in_z
    c0, c1, c2 = c0 * in_x, c1 * in_y, c2 * in_z + _ONE
    u, v, w = goal[0] - p[0] - u, goal[1] - p[1] - v, goal[2] - p[2] - w
    m0, m1, m2 = b1 * c2 - b2 * c1, b2 * c0 - b0 * c2, b0 * c1 - b1 * c0
    n0, n1, n2 = v * c2 - b2 * w, b0 * w - v * c0, v * c1 - b1 * w
    scale = _ONE / (a0 * m0 + a1 * m1 + a2 * m2)
    return (
        (u * m0 - a1 * n0 + a2 * n2) * scale,
        (a0 * n0 + u * m1 + a2 * n1) * scale,
        (u * m2 - a0 * n2 - a1 * n1) * scale,
        u * u + v * v + w * w,
    )


@helper
def _limit(step: np.float32) -> np.float32:
    return min(max(step, -_TWO), _TWO)


@helper
def _converge(flat: np.ndarray, sizes: tuple, steps: tuple, p: tuple, goal: tuple, limit: float) -> tuple:
    dx, dy, dz, error = _newton(flat, sizes, steps, p, goal)
    if not error < _ONE:  # The rows before belong to another plane.
        p = goal
        dx, dy, dz, error = _newton(flat, sizes, steps, p, goal)
    for _ in range(_NEWTON_STEPS):
        length = max(abs(dx), abs(dy), abs(dz))
        if length < limit:
            break
        dx, dy, dz = _limit(dx), _limit(dy), _limit(dz)
        trial = (p[0] + dx, p[1] + dy, p[2] + dz)
        result = _newton(flat, sizes, steps, trial, goal)
        if result[3] < error or length < 0.01:
            p, (dx, dy, dz, error) = trial, result
        else:
            dx, dy, dz = _HALF * dx, _HALF * dy, _HALF * dz
    return p[0] + dx, p[1] + dy, p[2] + dz


@helper
def _first_steps(flat: np.ndarray, sizes: tuple, steps: tuple, count: int, cells: np.ndarray, work: np.ndarray) -> None:
    """One step for a run of points. Their cells' corners are packed into rows first, so that it is vectorised.

    ``work`` has rows of ``_RUN``: 3 of points, which move, 3 of goals, 1 for the steps' squared lengths, and 24 more.
    """
    for n in range(count):
        cells[n] = _offset(sizes, (work[n], work[_RUN + n], work[2 * _RUN + n]))
    for n in range(count):
        corners = _corners(flat, np.uint64(cells[n]), steps, np.uint64(len(flat) // 3))
        for corner in range(8):
            work[(7 + corner) * _RUN + n] = corners[0][corner]
            work[(15 + corner) * _RUN + n] = corners[1][corner]
            work[(23 + corner) * _RUN + n] = corners[2][corner]
    for n in range(count):
        p, goal = (
            (work[n], work[_RUN + n], work[2 * _RUN + n]),
            (work[3 * _RUN + n], work[4 * _RUN + n], work[5 * _RUN + n]),
        )
        dx, dy, dz, _ = _step(_corners(work, 7 * _RUN + n, (4 * _RUN, 2 * _RUN, _RUN), 8 * _RUN), sizes, p, goal)
        work[n], work[_RUN + n], work[2 * _RUN + n] = p[0] + dx, p[1] + dy, p[2] + dz
        work[6 * _RUN + n] = dx * dx + dy * dy + dz * dz


@kernel
def solve(field: np.ndarray, points: np.ndarray, width: int, tolerance: float) -> None:
    """Replace each of the (3, n) ``points`` by the point that ``p + field(p)`` sends there, as ``plain._solve`` does.

    Points are rows of ``width``. A row starts from the solutions in the two before, and takes one step all together.
    That is enough for most of its points, and the others go on alone.
    """
    sizes, flat, limit = field.shape[1:], field.ravel(), np.float32(tolerance)
    steps = (
        np.uint64(sizes[1] * sizes[2] * (sizes[0] > 1)),
        np.uint64(sizes[2] * (sizes[1] > 1)),
        np.uint64(sizes[2] > 1),
    )
    cells, work = np.empty(_RUN, np.uint32), np.empty(31 * _RUN, np.float32)
    for row in range(0, points.shape[1], width):
        for at in range(row, row + width, _RUN):
            count = min(_RUN, row + width - at)
            last, before = at - min(row, width), at - min(row, 2 * width)
            for axis in range(3):
                own, near, far = points[axis, at:], points[axis, last:], points[axis, before:]
                guess, goal = work[axis * _RUN :], work[(3 + axis) * _RUN :]
                for n in range(count):
                    guess[n], goal[n] = _TWO * near[n] - far[n], own[n]
            _first_steps(flat, sizes, steps, count, cells, work)
            x, y, z = points[0, at:], points[1, at:], points[2, at:]
            for n in range(count):
                p = work[n], work[_RUN + n], work[2 * _RUN + n]
                if not work[6 * _RUN + n] < limit * limit:
                    p = _converge(flat, sizes, steps, p, (x[n], y[n], z[n]), limit)
                x[n], y[n], z[n] = p
