"""What must not be carried to other patients: lesions, and regions that nobody annotated."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor
lazy from scipy import ndimage

from monai_geoaug.geometry import Grid
from monai_geoaug.io.labels import class_map
from monai_geoaug.label_fusion.voting import WarpedAtlas, blurred, box_of
from monai_geoaug.registration.volume import RegistrationImage

_LEAST_VOXELS = 20
_RIM, _RIM_REACH = 1.5, 5  # The sigma of a class's surroundings, and how far they reach, in voxels.
_CLEAR = 2.0  # A class stands out if its contrast is this many times the spread within it and around it.
_FADED = 0.25  # A scan lacks it if only this share of that contrast is left there.


def voxels_of(label: np.ndarray, classes: Collection[int]) -> np.ndarray:
    """Where a (channels, *spatial) label has any of these classes, as ``class_map`` numbers them."""
    if not classes:
        return np.zeros(label.shape[1:], bool)
    found = np.isin(class_map(label), list(classes))
    if len(label) > 1 and label.max() <= 1:  # A lesion's mask may lie within its organ's.
        found |= (label[[n % len(label) for n in classes if 0 < n <= len(label)]] > 0.5).any(0)
    return found


def abstaining(classes: np.ndarray, grid: Grid, lesion: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    """An atlas's classes, inverted where they are only a guess. Under a lesion that is the nearest other class."""
    guesses = classes.copy()
    if lesion.any() and not lesion.all():
        (tight,) = ndimage.find_objects(lesion.view(np.uint8))
        box = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in tight)
        nearest = ndimage.distance_transform_edt(lesion[box], grid.spacing, return_distances=False, return_indices=True)
        guesses[box] = classes[box][tuple(nearest)]
    return np.where(lesion | ignored, ~guesses, classes)


def faded(scan: RegistrationImage, atlas: WarpedAtlas) -> dict[int, bool]:
    """For each class that stands out in the atlas's image, whether the scan shows nothing where it would lie."""
    grid = scan.grid
    (classes,), labelled = atlas.label.resample(grid, atlas.pull, "nearest")
    (own, _), (warped, weight) = scan.resample(grid), atlas.scan.resample(grid, atlas.pull)
    images, found = torch.stack([warped, own]), {}
    classes = classes.masked_fill(~labelled | (weight < 0.5), -1)
    for number in classes[classes > 0].unique().tolist():
        low, high = torch.aminmax((classes == number).nonzero(), dim=0)
        box = (low - _RIM_REACH).clamp(min=0), high + 1 + _RIM_REACH
        near, values = box_of(classes, *box), box_of(images, *box)
        around = (blurred((near == number).float(), grid, _RIM) > 0.03) & (near != number) & (near >= 0)
        inside, outside = values[:, near == number], values[:, around]
        if min(inside.shape[1], outside.shape[1]) >= _LEAST_VOXELS:
            there, here = (inside.mean(1) - outside.mean(1)).abs().tolist()
            if there > _CLEAR * (_spread(inside[0]) + _spread(outside[0])) / 2:
                found[number] = here < _FADED * there
    return found


def _spread(values: Tensor) -> float:
    """The median deviation, scaled as a standard deviation: a neighbouring organ does not add to it."""
    return 1.48 * float((values - values.median()).abs().median())
