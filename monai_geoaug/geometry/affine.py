"""Linear maps, and the logarithms in which they are averaged and mixed."""

import math

import numpy as np

_IDENTITIES = {2: np.eye(2), 3: np.eye(3)}


def rotation(angles: np.ndarray, dims: int) -> np.ndarray:
    """The product of turns about x, y and z by three angles in radians, as in MONAI. In 2D only the first counts."""
    result = np.eye(dims)
    for angle, (i, j) in zip(angles, [(0, 1)] if dims == 2 else [(1, 2), (2, 0), (0, 1)], strict=False):
        turn = np.eye(dims)
        turn[i, i] = turn[j, j] = math.cos(angle)
        turn[i, j], turn[j, i] = -math.sin(angle), math.sin(angle)
        result = result @ turn
    return result


def log(linear: np.ndarray) -> np.ndarray:
    """The matrix logarithm of a linear map that turns by less than half a circle."""
    values, vectors = np.linalg.eig(linear)
    return ((vectors * np.log(values.astype(complex))) @ np.linalg.inv(vectors)).real


def exp(logarithm: np.ndarray) -> np.ndarray:
    """The matrix exponential, by its series and squaring. Torch's takes a fifth of a small image's call."""
    halvings = max(math.frexp(math.sqrt(np.vdot(logarithm, logarithm)) * 8)[1], 0)
    small, identity = logarithm * 0.5**halvings, _IDENTITIES[len(logarithm)]
    result = identity + small / 4
    for order in (3, 2, 1):
        result = identity + small.dot(result) / order
    for _ in range(halvings):
        result = result.dot(result)
    return result


def stretch(linear: np.ndarray) -> float:
    """The greatest factor by which a linear map lengthens or shortens anything: at least one."""
    factors = np.linalg.svd(linear, compute_uv=False)
    return float(max(factors.max(), 1 / factors.min()))
