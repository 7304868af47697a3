"""Let labels correct a pose that intensities got wrong."""

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.registration.affine import align, merits
from monai_geoaug.registration.similarity import Similarity
from monai_geoaug.registration.turns import angle_of, is_planar, turns_of
from monai_geoaug.registration.volume import RegistrationImage, Volume

_VOXELS = {2: 96, 3: 40}
_SETTLED = 0.5  # The Dice from which the pose of a volume is taken to be right.
_AGREED = 0.65
_LEAST_GAIN = 0.04
_HALF_TURN_COST = 0.05
_MOST_MERIT_LOST = 0.35  # To lay one patient's tumour on another's costs more. A planar scan's merit has two terms.


def coarse_label(label: Volume, size: float) -> Volume:
    """With only the detail that a pose depends on, for anatomy of this size."""
    grid = label.grid.respaced(np.maximum(label.grid.spacing, size / _VOXELS[label.grid.dims]))
    return Volume(label.resample(grid, mode="nearest")[0], grid)


def _as_image(label: Volume, classes: Tensor) -> RegistrationImage:
    """Each of these sorted classes in a grey of its own, on black."""
    rank = torch.searchsorted(classes, label.values.contiguous())
    return RegistrationImage(
        Volume((0.3 + 0.7 * (rank + 1) / len(classes)) * torch.isin(label.values, classes), label.grid)
    )


def _dice(left: Volume, right: Volume, pose: np.ndarray) -> float:
    """Over all classes together."""
    seen, in_view = right.resample(left.grid.transformed(pose), mode="nearest")
    ours, theirs = (left.values > 0), (seen > 0) & in_view
    total = ours.sum() + (right.values > 0).sum() * _cell(right.grid) / (_cell(left.grid) * np.linalg.det(pose))
    return float(2 * (ours & theirs & (seen == left.values)).sum() / total)


def _cell(grid: Grid) -> float:
    return abs(float(np.linalg.det(grid.voxel_to_world)))


def _mass(image: Volume) -> tuple[np.ndarray, float]:
    """The centre of what is not black, and the side of a cube as large."""
    places = image.values[0].nonzero().cpu().numpy()
    return transform_points(image.grid.voxel_to_world, places.mean(0)), (len(places) * _cell(image.grid)) ** (
        1 / image.grid.dims
    )


def led_by_labels(
    reference: RegistrationImage, scan: RegistrationImage, pose: np.ndarray, similarity: Similarity
) -> np.ndarray:
    """``pose``, or one under which the labels overlap clearly better and the intensities still agree."""
    if reference.label is None or scan.label is None:
        return pose
    labels = [
        coarse_label(label, one.anatomy.size) for label, one in ((reference.label, reference), (scan.label, scan))
    ]
    classes = labels[0].values.unique()
    classes = classes[(classes > 0) & torch.isin(classes, labels[1].values.unique())]
    if not len(classes):
        return pose
    ours, theirs = (_as_image(label, classes) for label in labels)

    def overlap(pose: np.ndarray) -> float:
        return _dice(ours.image, theirs.image, pose)

    if (before := overlap(pose)) > _SETTLED and not is_planar(scan):
        return pose
    (here, size), (there, other) = _mass(ours.image), _mass(theirs.image)
    zoom = other / size if scan.grid.dims == 2 else 1.0
    turned = (homogeneous(zoom * turn, there - zoom * turn @ here) for turn in turns_of(scan))
    start = max(turned, key=lambda pose: overlap(pose) - _HALF_TURN_COST / np.pi * angle_of(pose))
    near, far = align(ours, [theirs] * 2, "ssd", align(ours, [theirs] * 2, "ssd", [pose, start]))
    best = near if overlap(near) > overlap(far) + _HALF_TURN_COST / np.pi * (angle_of(near) - angle_of(far)) else far
    if overlap(best) < before + _LEAST_GAIN:
        return pose
    old, new = merits(reference, scan, [pose, best], similarity)
    return best if new > old - _MOST_MERIT_LOST * (1 + is_planar(scan)) else pose


def labels_agree(moving: RegistrationImage, fixed: RegistrationImage, pull: LatticeMap) -> bool:
    """Whether the labels of two scans in one world overlap so well under ``pull`` that it must be right."""
    if moving.label is None or fixed.label is None:
        return False
    ours = coarse_label(fixed.label, fixed.anatomy.size)
    theirs = moving.label.resample(ours.grid, pull, "nearest")[0]
    both = ((ours.values == theirs) & (theirs > 0)).sum()
    return bool(2 * both > _AGREED * ((ours.values > 0).sum() + (theirs > 0).sum()))
