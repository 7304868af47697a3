"""Register one scan to another."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from monai_geoaug.geometry import Deformation, ShapeSpace
from monai_geoaug.io import Scan, as_scan
from monai_geoaug.kernels import LatticeMap, full_precision
from monai_geoaug.registration.affine import align
from monai_geoaug.registration.lddmm import RegistrationSettings, levels, match
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage

_MOST_VOXELS = 128  # Across the anatomy.
_MOST_CELLS = 48
_VOXELS_PER_CELL = 2.0


@contextlib.contextmanager
def registering() -> Iterator[None]:
    """Undo whatever an evaluation loop has set that would stop gradients or round coordinates."""
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        yield


def register(
    moving: Any,
    fixed: Any,
    *,
    settings: RegistrationSettings | None = None,
    channel: int | None = None,
    device: str | torch.device | None = None,
) -> Deformation:
    """Register two scans by their intensities: an affine, then LDDMM shooting.

    Args:
        moving: a path or a channel-first MetaTensor.
        fixed: likewise. The two may differ in shape, spacing, orientation, position and intensity scale.
        settings: the similarity, the metric and the effort.
        channel: which channel to compare.
        device: where to compute.

    Returns:
        The deformation that carries ``moving``, or its labels, onto the grid of ``fixed``.

    Example::

        deformation = register("a.nii.gz", "b.nii.gz")
        labels_on_b = deformation(labels_of_a, mode="label")
    """
    with registering():
        scans = as_scan(moving, "the moving image"), as_scan(fixed, "the fixed image")
        check_same_dims(*scans)
        source, fixed = (registration_image(scan, channel, device) for scan in scans)
        pull = register_pair(source, fixed, settings or RegistrationSettings())
    # A copy, since two scans with one header share a grid, and a target that is the source itself is none.
    return Deformation(pull._replace(displacement=pull.displacement.cpu()), source.grid, copy.copy(fixed.grid))


def check_same_dims(*scans: Scan) -> None:
    if len({scan.grid.dims for scan in scans}) > 1:
        raise ValueError(
            " but ".join(f"{scan.name} is {scan.grid.dims}D" for scan in scans) + ": they cannot be registered."
        )


def register_pair(source: RegistrationImage, fixed: RegistrationImage, settings: RegistrationSettings) -> LatticeMap:
    """From the world of ``fixed`` to the same anatomy in that of ``source``."""
    source, fixed = source.trimmed(), fixed.trimmed()
    (pose,) = align(fixed, [source], settings.similarity)
    box = fixed.anatomy.squared()
    spacing = np.maximum(box.spacing, box.size / _MOST_VOXELS)
    cell = max(_VOXELS_PER_CELL * np.prod(spacing) ** (1 / box.dims), box.size / _MOST_CELLS)
    space = ShapeSpace(box, settings.metric, box.size).with_cell(cell)
    scales = levels(space, spacing, settings.evaluations)
    momenta = match(source.transformed(np.linalg.inv(pose)), [fixed], scales, settings)
    return space.as_map(space.shoot(momenta).inverse[0]).between(np.eye(len(pose)), pose)
