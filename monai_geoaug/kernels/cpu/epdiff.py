"""Geodesic shooting, its right-hand side and the adjoints of both, on flattened lattices.

A neighbour along an axis is a fixed offset away. The stencil is zero on the faces, so offsets that wrap into the
next row do no harm, and every loop is one long vectorised run, in any dimension.
"""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.products import SLACK, along_axes


@helper
def _subtract_derivative(out: np.ndarray, weight: np.ndarray, field: np.ndarray, step: int) -> None:
    """``out -= weight * difference(field)``, for a weight that is zero on the faces."""
    count = len(out) - 2 * step
    middle, scale, ahead = out[step:], weight[step:], field[2 * step :]
    for n in range(count):
        middle[n] -= scale[n] * (ahead[n] - field[n])


@helper
def _subtract_flux(out: np.ndarray, weight: np.ndarray, field: np.ndarray, step: int) -> None:
    """``out -= difference(weight * field)``, for a weight that is zero on the faces."""
    count = len(out) - 2 * step
    middle, weight_ahead, ahead = out[step:], weight[2 * step :], field[2 * step :]
    for n in range(count):
        middle[n] -= weight_ahead[n] * ahead[n] - weight[n] * field[n]
    first_weight, first = weight[step:], field[step:]
    last_out, last_weight, last = out[count + step :], weight[count:], field[count:]
    for n in range(step):
        out[n] -= first_weight[n] * first[n]
    for n in range(step):
        last_out[n] += last_weight[n] * last[n]


@helper
def _product(out: np.ndarray, left: np.ndarray, right: np.ndarray, sign: float) -> None:
    for n in range(len(out)):
        out[n] = np.float32(sign) * left[n] * right[n]


@helper
def _copy(out: np.ndarray, values: np.ndarray) -> None:
    for n in range(len(out)):
        out[n] = values[n]


@helper
def _start(out: np.ndarray, field: np.ndarray) -> None:
    """Set the (2, dims, points) ``out`` to zero and to ``-field``."""
    for i in range(len(field)):
        zero, negated, row = out[0, i], out[1, i], field[i]
        for n in range(len(row)):
            zero[n] = 0
            negated[n] = -row[n]


@kernel
def rates(state: np.ndarray, velocity: np.ndarray, stencil: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    """As ``plain.rates``, for one state. ``steps`` holds the flat offset of a neighbour along each axis."""
    speed, weighted = np.empty_like(stencil[0]), np.empty_like(stencil[0])
    m, u, v, dm, du = state[0], state[1], velocity, out[0], out[1]
    _start(out, v)
    for j in range(len(steps)):
        _product(speed, stencil[j], v[j], 1)
        for i in range(len(steps)):
            _product(weighted, stencil[j], m[i], 1)
            _subtract_derivative(dm[j], weighted, v[i], steps[j])
            _subtract_flux(dm[i], speed, m[i], steps[j])
            _subtract_derivative(du[i], speed, u[i], steps[j])


@kernel
def rates_adjoint(
    state: np.ndarray,
    velocity: np.ndarray,
    stencil: np.ndarray,
    steps: np.ndarray,
    grad: np.ndarray,
    state_grad: np.ndarray,
    velocity_grad: np.ndarray,
) -> None:
    """Pull ``grad``, the gradient at the output of ``rates``, back to its inputs. ``state_grad`` starts at zero."""
    back, pulled, weighted = np.empty_like(stencil[0]), np.empty_like(stencil[0]), np.empty_like(stencil[0])
    m, u, v, a, b = state[0], state[1], velocity, grad[0], grad[1]
    gm, gu, gv = state_grad[0], state_grad[1], velocity_grad
    for i in range(len(steps)):
        row, given = gv[i], b[i]
        for n in range(len(row)):
            row[n] = -given[n]
    for j in range(len(steps)):
        _product(back, stencil[j], v[j], -1)
        _product(pulled, stencil[j], a[j], 1)
        for i in range(len(steps)):
            _subtract_derivative(gm[i], pulled, v[i], steps[j])
            _subtract_derivative(gm[i], back, a[i], steps[j])
            _subtract_flux(gu[i], back, b[i], steps[j])
            _product(weighted, stencil[j], m[i], -1)
            _subtract_flux(gv[i], weighted, a[j], steps[j])
            _subtract_derivative(gv[j], weighted, a[i], steps[j])
            _product(weighted, stencil[j], b[i], 1)
            _subtract_derivative(gv[j], weighted, u[i], steps[j])


@helper
def _scale(out: np.ndarray, values: np.ndarray, factors: np.ndarray, dims: int) -> None:
    for i in range(dims):
        _product(out[i * len(factors) : (i + 1) * len(factors)], values[i * len(factors) :], factors, 1)


@helper
def _scratch(size: int) -> tuple:
    return np.zeros(size + SLACK, np.float32), np.zeros(size + SLACK, np.float32), np.zeros(size + SLACK, np.float32)


@helper
def _smooth(out: np.ndarray, field: np.ndarray, waves: np.ndarray, spare: np.ndarray, tables: tuple) -> None:
    analysis, synthesis, gains, stencil, _, _, lattice, band = tables
    along_axes(waves, field, spare, len(stencil), analysis, lattice, band)
    _scale(waves, waves, gains[0], len(stencil))
    along_axes(out, waves, spare, len(stencil), synthesis, band, lattice)


@helper
def _runge_kutta(stage: int, count: int) -> tuple:
    """What a stage's slope adds to the step's end, and to the next stage's trial."""
    return np.float32((1, 2, 2, 1)[stage] / 6 / count), np.float32((1, 1, 2, 0)[stage] / 2 / count)


@kernel
def shoot(momentum: np.ndarray, tables: tuple, count: int, out: np.ndarray, history: np.ndarray) -> None:
    """As ``plain.shoot``, for one flat momentum, into the (2, dims, points) ``out``.

    Unless it is empty, the (stages, 3, dims, points) ``history`` takes each stage's state and velocity.
    """
    _, synthesis, gains, stencil, steps, to_cells, lattice, band = tables
    _, dims, points = out.shape
    size = dims * points
    waves, flow, spare = _scratch(size)
    start, trial, end = np.zeros(2 * size, np.float32), np.zeros(2 * size, np.float32), out.reshape(-1)
    rate = np.empty((2, dims, points), np.float32)
    slope = rate.reshape(-1)
    _scale(waves, momentum, gains[1], dims)
    along_axes(flow, waves, spare, dims, synthesis, band, lattice)
    for n in range(size):
        trial[n] = start[n] = flow[n]
    for step in range(count):
        for stage in range(4):
            _smooth(flow, trial, waves, spare, tables)
            if len(history):
                kept = history[4 * step + stage].reshape(-1)
                _copy(kept[: 2 * size], trial)
                _copy(kept[2 * size :], flow)
            rates(trial.reshape(2, dims, points), flow[:size].reshape(dims, points), stencil, steps, rate)
            weight, ahead = _runge_kutta(stage, count)
            if stage == 0:
                for n in range(2 * size):
                    end[n], trial[n] = start[n] + weight * slope[n], start[n] + ahead * slope[n]
            elif stage < 3:
                for n in range(2 * size):
                    end[n], trial[n] = end[n] + weight * slope[n], start[n] + ahead * slope[n]
            else:
                for n in range(2 * size):
                    trial[n] = start[n] = end[n] + weight * slope[n]
    for i in range(dims):
        for n in range(points):
            out[0, i, n], out[1, i, n] = start[i * points + n], start[size + i * points + n] * to_cells[i]


@kernel
def shoot_adjoint(history: np.ndarray, tables: tuple, grad: np.ndarray) -> None:
    """Pull the flat ``grad`` at a shooting's last state back to its first, in place. The kernel is its own adjoint."""
    stencil, steps = tables[3], tables[4]
    (dims, points), size, count = stencil.shape, stencil.size, len(history) // 4
    (waves, flow, spare), flow_grad = _scratch(size), np.zeros(size + SLACK, np.float32)
    end, slope, trial = np.empty_like(grad), np.empty_like(grad), np.zeros_like(grad)
    for at in range(len(history) - 1, -1, -1):
        if at % 4 == 3:
            _copy(end, grad)
        weight, ahead = _runge_kutta(at % 4, count)
        for n in range(2 * size):
            slope[n], trial[n] = weight * end[n] + ahead * trial[n], 0
        kept = history[at].reshape(-1)
        rates_adjoint(
            kept[: 2 * size].reshape(2, dims, points),
            kept[2 * size :].reshape(dims, points),
            stencil,
            steps,
            slope.reshape(2, dims, points),
            trial.reshape(2, dims, points),
            flow_grad[:size].reshape(dims, points),
        )
        _smooth(flow, flow_grad, waves, spare, tables)
        for n in range(size):
            trial[n] += flow[n]
        for n in range(2 * size):
            grad[n] += trial[n]


@kernel
def peak_speed(momenta: np.ndarray, tables: tuple) -> float:
    """As ``plain.peak_speed``, for (batch, coefficients) momenta."""
    _, synthesis, gains, stencil, _, to_cells, lattice, band = tables
    (dims, points), most = stencil.shape, np.float32(0)
    waves, flow, spare = _scratch(stencil.size)
    for momentum in momenta:
        _scale(waves, momentum, gains[2], dims)
        along_axes(flow, waves, spare, dims, synthesis, band, lattice)
        squares = np.zeros(points, np.float32)
        for i in range(dims):
            speeds = flow[i * points :]
            for n in range(points):
                squares[n] += (speeds[n] * to_cells[i]) ** 2
        most = max(most, squares.max())
    return np.sqrt(most)
