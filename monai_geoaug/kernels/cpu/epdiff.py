"""Geodesic shooting, its right-hand side and the adjoint of that, on flattened lattices.

A neighbour along an axis is a fixed offset away. The stencil is zero on the faces, so offsets that wrap into the
next row do no harm, and every loop is one long vectorised run, in any dimension.
"""

from __future__ import annotations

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
def _start(out: np.ndarray, field: np.ndarray) -> None:
    """Set the (2, dims, points) ``out`` to zero and to ``-field``."""
    for i in range(len(field)):
        zero, negated, row = out[0, i], out[1, i], field[i]
        for n in range(len(row)):
            zero[n] = 0
            negated[n] = -row[n]


@kernel
def rates(state: np.ndarray, velocity: np.ndarray, stencil: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    """As ``plain.rates``. ``steps`` holds the flat offset of a neighbour along each axis."""
    speed, weighted = np.empty_like(stencil[0]), np.empty_like(stencil[0])
    for item in range(len(state)):
        m, u, v, dm, du = state[item, 0], state[item, 1], velocity[item], out[item, 0], out[item, 1]
        _start(out[item], v)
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
    for item in range(len(state)):
        m, u, v, a, b = state[item, 0], state[item, 1], velocity[item], grad[item, 0], grad[item, 1]
        gm, gu, gv = state_grad[item, 0], state_grad[item, 1], velocity_grad[item]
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


@kernel
def shoot(momentum: np.ndarray, tables: tuple, count: int, out: np.ndarray) -> None:
    """As ``plain.shoot``, for one flat momentum, into the (2, dims, points) ``out``."""
    analysis, synthesis, gains, stencil, steps, to_cells, lattice, band = tables
    _, dims, points = out.shape
    size = dims * points
    waves, flow, spare = (
        np.zeros(size + SLACK, np.float32),
        np.zeros(size + SLACK, np.float32),
        np.zeros(size + SLACK, np.float32),
    )
    start, trial, end = np.zeros(2 * size, np.float32), np.zeros(2 * size, np.float32), out.reshape(-1)
    rate = np.empty((1, 2, dims, points), np.float32)
    slope = rate.reshape(-1)
    _scale(waves, momentum, gains[1], dims)
    along_axes(flow, waves, spare, dims, synthesis, band, lattice)
    for n in range(size):
        trial[n] = start[n] = flow[n]
    for _ in range(count):
        for stage in range(4):
            along_axes(waves, trial, spare, dims, analysis, lattice, band)
            _scale(waves, waves, gains[0], dims)
            along_axes(flow, waves, spare, dims, synthesis, band, lattice)
            rates(trial.reshape(1, 2, dims, points), flow[:size].reshape(1, dims, points), stencil, steps, rate)
            weight, ahead = np.float32((1, 2, 2, 1)[stage] / 6 / count), np.float32((1, 1, 2, 0)[stage] / 2 / count)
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
def peak_speed(momenta: np.ndarray, tables: tuple) -> float:
    """As ``plain.peak_speed``, for (batch, coefficients) momenta."""
    _, synthesis, gains, stencil, _, to_cells, lattice, band = tables
    (dims, points), most = stencil.shape, np.float32(0)
    waves, flow, spare = (
        np.zeros(stencil.size + SLACK, np.float32),
        np.zeros(stencil.size + SLACK, np.float32),
        np.zeros(stencil.size + SLACK, np.float32),
    )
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
