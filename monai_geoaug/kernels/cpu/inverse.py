"""Invert a lattice map point by point, by Newton's method. As in ``maps``, everything is three-dimensional."""

import numpy as np

from monai_geoaug.kernels.cpu.gather import corners_at, with_slopes
from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.maps import cell
from monai_geoaug.kernels.plain import NEWTON_STEPS, RESCUE_STEPS, STALLED

_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
_RUN = 80  # Points that take a step together. Its rows of scratch space must not be a power of two apart.


@helper
def _offset(sizes: tuple, p: tuple) -> np.uint32:
    return np.uint32(
        (cell(p[0], sizes[0])[0] * sizes[1] + cell(p[1], sizes[1])[0]) * sizes[2] + cell(p[2], sizes[2])[0]
    )


@helper
def _corners(flat: np.ndarray, at: int, steps: tuple, size: int) -> tuple:
    return corners_at(flat, at, steps), corners_at(flat, at + size, steps), corners_at(flat, at + size + size, steps)


@helper
def _newton(flat: np.ndarray, sizes: tuple, steps: tuple, p: tuple, goal: tuple) -> tuple:
    return _step(_corners(flat, np.uint64(_offset(sizes, p)), steps, np.uint64(len(flat) // 3)), sizes, p, goal)


@helper
def _step(corners: tuple, sizes: tuple, p: tuple, goal: tuple) -> tuple:
    """The Newton step from ``p`` towards the point that the map sends to ``goal``, and the squared miss at ``p``."""
    _, x, in_x = cell(p[0], sizes[0])
    _, y, in_y = cell(p[1], sizes[1])
    _, z, in_z = cell(p[2], sizes[2])
    u, a0, a1, a2 = with_slopes(corners[0], x, y, z)
    v, b0, b1, b2 = with_slopes(corners[1], x, y, z)
    w, c0, c1, c2 = with_slopes(corners[2], x, y, z)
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
    for _ in range(NEWTON_STEPS):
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
    if not error > STALLED:
        return p[0] + dx, p[1] + dy, p[2] + dz
    p = goal
    for _ in range(RESCUE_STEPS):
        dx, dy, dz, _ = _newton(flat, sizes, steps, p, goal)
        length = max(abs(dx), abs(dy), abs(dz))
        share = _HALF / max(length, _ONE)
        p = (p[0] + share * dx, p[1] + share * dy, p[2] + share * dz)
        if length < limit:
            break
    return p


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
