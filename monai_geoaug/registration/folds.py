"""Smooth a map where it folds, and nowhere else."""

import itertools

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.registration.padding import dilated

_LEAST_VOLUME = 0.04
_ROUNDS = 200


def _least_volumes(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """At each of some flat indices into a (dims, *lattice) displacement, the least Jacobian of the cells that meet."""
    dims, flat = len(field), field.reshape(len(field), -1)
    here, places, edges = flat[:, points], np.unravel_index(points, field.shape[1:]), []
    for axis, (place, size) in enumerate(zip(places, field.shape[1:], strict=True)):
        stride = int(np.prod(field.shape[axis + 2 :]))
        both = np.stack(
            [here - flat[:, points - stride * (place > 0)], flat[:, points + stride * (place < size - 1)] - here]
        )
        both[:, axis] += 1
        edges.append(both)
    if dims == 2:
        return np.min([a[0] * b[1] - a[1] * b[0] for a, b in itertools.product(*edges)], 0)
    normals = [np.cross(b, c, axis=0) for b, c in itertools.product(*edges[1:])]
    return np.min([(a * normal).sum(0) for a, normal in itertools.product(edges[0], normals)], 0)


def _relax(field: np.ndarray, points: np.ndarray) -> None:
    """Move these points halfway to the mean of their neighbours."""
    flat, places = field.reshape(len(field), -1), np.unravel_index(points, field.shape[1:])
    total = np.zeros_like(flat[:, points])
    for axis, (place, size) in enumerate(zip(places, field.shape[1:], strict=True)):
        stride = int(np.prod(field.shape[axis + 2 :]))
        total += flat[:, points - stride * (place > 0)] + flat[:, points + stride * (place < size - 1)]
    flat[:, points] = (flat[:, points] + total / (2 * len(field))) / 2


def without_folds(displacement: Tensor) -> Tensor:
    """A (dims, *lattice) displacement in cells, changed only around the points at which it would fold."""
    if not kernels.folds(displacement):
        return displacement
    field, least = displacement.cpu().numpy().copy(), _LEAST_VOLUME
    suspects = everywhere = np.arange(field[0].size)
    for done in range(_ROUNDS):
        tight = np.zeros(field.shape[1:], bool)
        tight.flat[suspects[_least_volumes(field, suspects) < least]] = True
        if tight.any():
            near = dilated(tight, 1 + done // 20)
            _relax(field, np.flatnonzero(near))
            suspects = np.flatnonzero(dilated(near))
        elif kernels.folds(torch.from_numpy(field)):  # Inside a cell, whose corners are sound.
            least, suspects = 1.6 * least, everywhere
        else:
            break
    while kernels.folds(torch.from_numpy(field)):
        field = np.nan_to_num(0.9 * field)
    return torch.from_numpy(field).to(displacement)
