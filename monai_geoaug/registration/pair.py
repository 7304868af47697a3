"""Register one scan to another."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from monai_geoaug.geometry import Deformation, Grid, ShapeSpace
from monai_geoaug.io import Scan, as_scan
from monai_geoaug.kernels import LatticeMap, full_precision
from monai_geoaug.registration.affine import align, rivals
from monai_geoaug.registration.confidence import LAG_COST, confidence, is_sure
from monai_geoaug.registration.flow import flow
from monai_geoaug.registration.lddmm import Level, RegistrationSettings, descend, levels, match
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage

_MOST_VOXELS = 128  # Across the anatomy.
_MOST_CELLS = 48
_VOXELS_PER_CELL = 2.0
_FLOW_CELLS = 1.4, 2.0  # In voxels: at the last level, and at those before it.
_LEAST_VOXELS = 26
_WINDOW = 0.75  # Of a fit's.
_SUPPLE = 0.3  # Of a fit's regularity. A pair's map is never extrapolated or mixed, so it may bend more.


@contextlib.contextmanager
def registering() -> Iterator[None]:
    """Undo whatever an evaluation loop has set that would stop gradients or round coordinates."""
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        yield


def register(
    moving: Any,
    fixed: Any,
    *,
    moving_mask: Any = None,
    fixed_mask: Any = None,
    settings: RegistrationSettings | None = None,
    channel: int | None = None,
    device: str | torch.device | None = None,
) -> Deformation:
    """Register two scans by their intensities: an affine, LDDMM shooting, and a flow for the detail.

    Args:
        moving: a path or a channel-first MetaTensor.
        fixed: likewise. The two may differ in shape, spacing, orientation, position and intensity scale.
        moving_mask: a path or a tensor that is not zero where ``moving`` is to be compared. The rest has no effect.
        fixed_mask: likewise for ``fixed``.
        settings: the similarity, the metric and the effort.
        channel: which channel to compare.
        device: where to compute.

    Returns:
        The deformation that carries ``moving``, or its labels, onto the grid of ``fixed``.

    Raises:
        ValueError: a scan cannot be read, is constant or not finite, or the two differ in dimensions.

    Example::

        deformation = register("a.nii.gz", "b.nii.gz")
        labels_on_b = deformation(labels_of_a, mode="label")
    """
    with registering():
        scans = as_scan(moving, "the moving image"), as_scan(fixed, "the fixed image")
        check_same_dims(*scans)
        source, fixed = (
            registration_image(replace(scan, mask=mask), channel, device)
            for scan, mask in zip(scans, (moving_mask, fixed_mask), strict=True)
        )
        settings = settings or RegistrationSettings()
        pull = best_attempt(source, fixed, settings).finished(settings)
    # A copy, since two scans with one header share a grid, and a target that is the source itself is none.
    return Deformation(pull._replace(displacement=pull.displacement.cpu()), source.grid, copy.copy(fixed.grid))


def check_same_dims(*scans: Scan) -> None:
    if len({scan.grid.dims for scan in scans}) > 1:
        raise ValueError(
            " but ".join(f"{scan.name} is {scan.grid.dims}D" for scan in scans) + ": they cannot be registered."
        )


@dataclass(frozen=True, eq=False)
class Attempt:
    """An affine from one start, and the geodesic that follows it. ``moving`` has that ``pose`` undone."""

    moving: RegistrationImage
    fixed: RegistrationImage
    pose: np.ndarray
    pull: LatticeMap
    lag: float

    @functools.cached_property
    def confidence(self) -> float:
        """How far it can be believed, on one scale for all cohorts: see ``LEAST_CONFIDENCE``."""
        return confidence(self.moving, self.fixed, self.pull, self.pose)

    def finished(self, settings: RegistrationSettings) -> LatticeMap:
        """With the detail that a flow adds: from the world of the fixed scan to the moving one's own."""
        (box, spacing), pull = _frame(self.fixed), self.pull
        finest = np.prod(spacing) ** (1 / box.dims)  # Detail in a slice is of no use where the slices are far apart.
        coarsest = max(int(np.log2(box.size / finest / _LEAST_VOXELS)), 0)
        steps = settings.evaluations[-1] * (3 if coarsest else 2) // 2  # A finer scan has more to bring together.
        for halvings in range(coarsest, -1, -1):
            grid = box.respaced(np.maximum(spacing, finest * 2**halvings), least=4)
            lattice = grid.respaced(np.maximum(grid.spacing, _FLOW_CELLS[halvings > 0] * grid.spacing.min()), least=4)
            pull = flow(self.moving, self.fixed, pull, grid, lattice, steps, settings)
        return pull.between(np.eye(len(self.pose)), self.pose)


def _frame(fixed: RegistrationImage) -> tuple[Grid, np.ndarray]:
    """The box in which a pair is compared, and the finest spacing along its axes."""
    box = fixed.anatomy.squared()
    return box, np.maximum(box.spacing, box.size / _MOST_VOXELS)


def _levels(fixed: RegistrationImage, settings: RegistrationSettings) -> list[Level]:
    box, spacing = _frame(fixed)
    cell = max(_VOXELS_PER_CELL * np.prod(spacing) ** (1 / box.dims), box.size / _MOST_CELLS)
    return levels(ShapeSpace(box, settings.metric, box.size).with_cell(cell), spacing, settings.evaluations)


def best_attempt(source: RegistrationImage, fixed: RegistrationImage, settings: RegistrationSettings) -> Attempt:
    """From the best start, or from another if that one is doubtful. The last level is left to ``finished``."""
    source, fixed = source.trimmed(), fixed.trimmed()
    scales = _levels(fixed, settings)
    scales = scales[:-1] or scales
    supple = replace(settings, regularity=_SUPPLE * settings.regularity, window=_WINDOW * settings.window)

    def attempt(lag: float, start: np.ndarray) -> Attempt:
        (pose,) = align(fixed, [source], settings.similarity, [start])
        moving, space = source.transformed(np.linalg.inv(pose)), scales[-1].space
        pull = space.as_map(space.shoot(descend(moving, [fixed], scales, supple)).inverse[0])
        return Attempt(moving, fixed, pose, pull, lag)

    first, *others = rivals(fixed, source, settings.similarity)
    best = attempt(*first)
    for other in others if settings.similarity != "mi" else ():
        if not is_sure(best.confidence, fixed.grid.dims):
            best = max(best, attempt(*other), key=lambda one: one.confidence - LAG_COST * one.lag)
    return best


def register_pair(source: RegistrationImage, fixed: RegistrationImage, settings: RegistrationSettings) -> LatticeMap:
    """From the world of ``fixed`` to the same anatomy in that of ``source``, by a geodesic alone.

    How well the scans then agree says whether they show the same anatomy. After a flow, anything would.
    """
    source, fixed = source.trimmed(), fixed.trimmed()
    (pose,), scales = align(fixed, [source], settings.similarity), _levels(fixed, settings)
    momenta, space = match(source.transformed(np.linalg.inv(pose)), [fixed], scales, settings), scales[-1].space
    return space.as_map(space.shoot(momenta).inverse[0]).between(np.eye(len(pose)), pose)
