"""Geodesic shooting and its adjoint, on flattened lattices.

Each component of a field is a row of one array, ``work``, and ends in a gap of zeros. A neighbour along an axis is a
fixed offset away, one of ``steps``. The stencil is zero on the faces, so offsets that wrap into the next line of the
lattice or into a gap do no harm, and a stage of Runge-Kutta is one sweep, in any dimension.

The rows are a blank one, the velocity, four states of a momentum and a displacement, and three of scratch space.
"""

from typing import Any

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.lanes import LANES, load, load_one, store, zeros
from monai_geoaug.kernels.cpu.products import along_axes

# Numba would compile a helper anew for each literal that it is given, so constants are passed as numpy's.
_ZERO, _VELOCITY, _UNIT = np.int64(0), np.int64(1), np.float32(1)


def row_count(dims: int) -> int:
    return 1 + dims + 4 * 2 * dims + 3


@helper
def _states(dims: int) -> tuple:
    """The first row of each state."""
    return 1 + dims, 1 + 3 * dims, 1 + 5 * dims, 1 + 7 * dims


@helper
def _difference(work: np.ndarray, at: int, step: int) -> Any:
    return load(work, at + step) - load(work, at - step)


@helper
def _flux(
    stencil: np.ndarray, weight: int, left: np.ndarray, first: int, right: np.ndarray, second: int, step: int
) -> Any:
    """The difference of the product of the stencil and two fields."""
    ahead = load(stencil, weight + step) * load(left, first + step) * load(right, second + step)
    return ahead - load(stencil, weight - step) * load(left, first - step) * load(right, second - step)


@helper
def _fall(work: np.ndarray, stencil: np.ndarray, steps: tuple, field: int, n: int, i: int, momentum: bool) -> Any:
    """``plain.rates`` negated, for component ``i`` of the momentum or displacement whose first row is ``field``.

    It is for the vector of points from ``n`` on. The stencil has the same rows as the velocity.
    """
    pitch = work.shape[1]
    v, f, own = _VELOCITY * pitch + n, field * pitch + n, i * pitch
    total = zeros() if momentum else load(work, v + own)
    stretch = zeros()
    for j in range(len(steps)):
        along = v + j * pitch
        if momentum:
            stretch += load(work, f + j * pitch) * _difference(work, along, steps[i])
            total += _flux(stencil, along, work, along, work, f + own, steps[j])
        else:
            total += load(stencil, along) * load(work, along) * _difference(work, f + own, steps[j])
    return total + load(stencil, v + own) * stretch if momentum else total


@helper
def _stage(work: np.ndarray, tables: tuple, stage: int, count: int, momentum: bool) -> None:
    """Make the next trial from the slope at this one. The last stage makes the next step's start from all four.

    The trials hold the earlier slopes, which so need no sum of their own.
    """
    _, _, _, stencil, steps, _, lattice, _ = tables
    pitch, dims = work.shape[1], len(steps)
    start, apart = _states(dims)[0] + (0 if momentum else dims), 2 * dims * pitch
    trial, reach = start + 2 * dims * stage, np.float32((3, 3, 6, 1)[stage] / 6 / count)
    for n in range(0, lattice[0] * lattice[1] * lattice[2], LANES):
        # All are worked out before any is stored, so that they share what they read.
        falls = (
            _fall(work, stencil, steps, trial, n, _ZERO, momentum),
            _fall(work, stencil, steps, trial, n, _ZERO + 1, momentum),
            _fall(work, stencil, steps, trial, n, dims - 1, momentum),
        )
        for i in range(dims):
            at = (start + i) * pitch + n
            base = load(work, at)
            if stage == 3:
                second = load(work, at + 2 * apart)
                base = (load(work, at + apart) - base + second + second + load(work, at + 3 * apart)) * (1 / 3)
            store(work, at + (stage + 1) % 4 * apart, base - reach * falls[i])


@helper
def _scale(out: np.ndarray, to: int, values: np.ndarray, at: int, count: int, factor: float) -> None:
    """Copy ``count`` values, from one flat index to another, times a factor."""
    whole = count - count % LANES
    for n in range(0, whole, LANES):
        store(out, to + n, load(values, at + n) * factor)
    for n in range(whole, count):
        store(out, to + n, load_one(values, at + n) * factor)


@helper
def _clear(work: np.ndarray, first: int, stop: int, start: int) -> None:
    """Zero some rows, from the vector that holds column ``start`` on."""
    for row in range(first, stop):
        for n in range(start - start % LANES, work.shape[1], LANES):
            store(work, row * work.shape[1] + n, zeros())


@helper
def _synthesise(work: np.ndarray, row: int, waves: np.ndarray, at: int, gain: int, tables: tuple) -> None:
    """Fill a row with the field of the waves at a flat index, times one of the gains."""
    _, synthesis, gains, _, _, _, lattice, band = tables
    spare, count = len(work) - 3, gains.shape[1]
    for n in range(count):
        store(work, spare * work.shape[1] + n, load_one(waves, at + n) * load_one(gains, gain * count + n))
    along_axes(work, row, spare, synthesis, band, lattice)
    store(work, row * work.shape[1] + lattice[0] * lattice[1] * lattice[2], zeros())


@helper
def _smooth(work: np.ndarray, to: int, source: int, tables: tuple) -> None:
    """As ``plain.smooth``, from some rows to others."""
    analysis, _, _, _, steps, _, lattice, band = tables
    for i in range(len(steps)):
        along_axes(work, len(work) - 3, source + i, analysis, lattice, band)
        _synthesise(work, to + i, work, (len(work) - 3) * work.shape[1], _ZERO, tables)


@helper
def _peak_speed(work: np.ndarray, to_cells: np.ndarray, points: int) -> float:
    most, pitch = np.float32(0), work.shape[1]
    for n in range(0, points, LANES):
        squares = zeros()
        for i in range(len(to_cells)):
            speed = load(work, (_VELOCITY + i) * pitch + n) * to_cells[i]
            squares += speed * speed
        if squares >= most:
            store(work, (len(work) - 1) * pitch, squares)
            for lane in range(LANES):
                most = max(most, work[-1, lane])
    return np.sqrt(most)


@kernel
def shoot(
    momentum: np.ndarray, tables: tuple, count: int, work: np.ndarray, out: np.ndarray, history: np.ndarray
) -> float:
    """As ``plain.shoot``, for one flat momentum, in two calls on the same ``work``.

    The first, with a ``count`` of zero, finds the initial velocity and returns ``plain.peak_speed``. The second takes
    ``count`` steps, and fills the flat ``out`` with the last state, or with its displacement if only that fits. Unless
    it is empty, the (stages, 1 + 3 * dims, columns) ``history`` takes each stage's blank row, velocity and state.
    """
    _, _, gains, _, steps, to_cells, lattice, _ = tables
    dims, points, pitch = len(steps), lattice[0] * lattice[1] * lattice[2], work.shape[1]
    start, parts = _states(dims)[0], len(out) // (dims * points)
    if not count:
        _clear(work, _ZERO, len(work), points)
    for i in range(dims):
        _synthesise(work, (start if count else _VELOCITY) + i, momentum, i * gains.shape[1], 1 if count else 2, tables)
    if not count:
        return _peak_speed(work, to_cells, points)
    _clear(work, start + dims, start + 2 * dims, _ZERO)
    for at in range(4 * count):
        trial = _states(dims)[at % 4]
        if at:
            _smooth(work, _VELOCITY, trial, tables)
        if len(history):
            kept = at * (1 + 3 * dims) * pitch
            _scale(history, kept + points, work, points, start * pitch - points, _UNIT)
            _scale(history, kept + start * pitch, work, trial * pitch, 2 * dims * pitch, _UNIT)
        _stage(work, tables, at % 4, count, np.False_)
        if parts == 2 or at < 4 * count - 1:
            _stage(work, tables, at % 4, count, np.True_)
    for row in range((2 - parts) * dims, 2 * dims):
        to, factor = (row - (2 - parts) * dims) * points, _UNIT if row < dims else to_cells[row - dims]
        _scale(out, to, work, (start + row) * pitch, points, factor)
    return 0.0


@helper
def _rates_adjoint(work: np.ndarray, kept: np.ndarray, stencil: np.ndarray, steps: tuple, n: int, i: int) -> tuple:
    """Pull the gradient at a stage's slope, in the third state, back to its momentum, displacement and velocity."""
    pitch, dims = work.shape[1], len(steps)
    state, _, slope, _ = _states(dims)
    v, m, u = _VELOCITY * pitch + n, state * pitch + n, (state + dims) * pitch + n
    a, b, own = slope * pitch + n, (slope + dims) * pitch + n, i * pitch
    to_m = to_u = to_v = stretch = zeros()
    for j in range(dims):
        row, step = j * pitch, steps[j]
        carried = load(kept, v + row) * _difference(work, a + own, step)
        to_m += load(stencil, v + row) * (carried - load(work, a + row) * _difference(kept, v + own, step))
        to_u += _flux(stencil, v + row, kept, v + row, work, b + own, step)
        to_v += _flux(stencil, v + row, work, a + row, kept, m + own, step)
        stretch += load(kept, m + row) * _difference(work, a + row, steps[i])
        stretch -= load(work, b + row) * _difference(kept, u + row, steps[i])
    return to_m, to_u, to_v + load(stencil, v + own) * stretch - load(work, b + own)


@kernel
def shoot_adjoint(history: np.ndarray, tables: tuple, work: np.ndarray, grad: np.ndarray) -> None:
    """Pull the flat ``grad`` at a shooting's last state back to its first, in place."""
    _, _, _, stencil, steps, _, lattice, _ = tables
    dims, points, pitch = len(steps), lattice[0] * lattice[1] * lattice[2], work.shape[1]
    total, end, slope, trial = _states(dims)
    _clear(work, _ZERO, len(work), _ZERO)
    for row in range(2 * dims):
        _scale(work, (total + row) * pitch, grad, row * points, points, _UNIT)
    for at in range(len(history) - 1, -1, -1):
        # What this stage's slope added to the step's end, and to the next trial.
        kept, count = history[at], len(history) // 4
        weight, ahead = (1, 2, 2, 1)[at % 4] / 6 / count, (1, 1, 2, 0)[at % 4] / 2 / count
        if at % 4 == 3:
            _scale(work, end * pitch, work, total * pitch, 2 * dims * pitch, _UNIT)
        for n in range(0, 2 * dims * pitch, LANES):
            store(work, slope * pitch + n, weight * load(work, end * pitch + n) + ahead * load(work, trial * pitch + n))
        for n in range(0, points, LANES):
            for i in range(dims):
                to_m, to_u, to_v = _rates_adjoint(work, kept, stencil, steps, n, i)
                store(work, (trial + i) * pitch + n, to_m)
                store(work, (trial + dims + i) * pitch + n, to_u)
                store(work, (_VELOCITY + i) * pitch + n, to_v)
        _smooth(work, _VELOCITY, _VELOCITY, tables)  # The metric's kernel is its own adjoint.
        for n in range(0, 2 * dims * pitch, LANES):
            pulled = load(work, trial * pitch + n)
            if n < dims * pitch:
                pulled += load(work, _VELOCITY * pitch + n)
                store(work, trial * pitch + n, pulled)
            store(work, total * pitch + n, load(work, total * pitch + n) + pulled)
    for row in range(2 * dims):
        _scale(grad, row * points, work, (total + row) * pitch, points, _UNIT)
