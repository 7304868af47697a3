"""Linear maps, and the logarithms in which they are averaged and mixed."""

import math

import numpy as np
lazy import scipy.linalg
lazy from scipy.spatial.transform import Rotation

_IDENTITIES = {2: np.eye(2), 3: np.eye(3)}
_HALF_TURN = math.pi - 0.01  # Any closer, and the least stretch makes the logarithm huge.
_TILTS = math.radians(20), math.radians(45)
_PARALLEL = 1e-5  # Eigenvectors that span less volume than this are no basis, as with a shear.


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
    """The real matrix logarithm of a linear map that does not mirror.

    Half a turn with a stretch may have none. It gets the sum of the turn's and the stretch's own.
    """
    values, vectors = np.linalg.eig(linear)
    logs = np.log(values.astype(complex))
    if np.count_nonzero(np.abs(logs.imag) > _HALF_TURN) == 2:
        return _polar_log(linear)
    if abs(np.linalg.det(vectors)) < _PARALLEL:
        return scipy.linalg.logm(np.asarray(linear, float)).real
    return ((vectors * logs) @ np.linalg.inv(vectors)).real


def shape_log(pose: np.ndarray) -> np.ndarray:
    """The logarithm in which poses are mixed: size, proportions and a small tilt, in the template's frame.

    A large turn says how the scan was taken, and nothing of its patient, so it counts less the larger it is.
    """
    linear = pose[:-1, :-1]
    left, _, right = np.linalg.svd(linear)
    dims, turn = len(linear), np.eye(3)
    turn[:dims, :dims] = left @ right
    if (angle := math.acos(np.clip((np.trace(turn) - 1) / 2, -1, 1))) <= _TILTS[0]:
        return log(linear)
    kept = np.interp(angle, _TILTS, [_TILTS[0], 0]) / angle
    return log((Rotation.from_matrix(turn) ** (kept - 1)).as_matrix()[:dims, :dims] @ linear)


def _polar_log(linear: np.ndarray) -> np.ndarray:
    left, factors, right = np.linalg.svd(linear)
    dims, turn = len(linear), np.eye(3)
    turn[:dims, :dims] = left @ right
    spin = np.cross(np.eye(3), Rotation.from_matrix(turn).as_rotvec())
    return spin[:dims, :dims] + (right.T * np.log(factors)) @ right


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
