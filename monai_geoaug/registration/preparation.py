"""From a scan as it comes to what is registered of it."""

import itertools
from collections.abc import Collection
from typing import Any, cast

import numpy as np
import torch

from monai_geoaug.geometry import Grid
from monai_geoaug.io import Scan
from monai_geoaug.io.scan import with_label
from monai_geoaug.registration.padding import (
    Box,
    continued,
    dilated,
    equal,
    field_of_view,
    is_drawing,
    margins,
    sampled,
    surround,
)
from monai_geoaug.registration.volume import RegistrationImage, Volume

_SAMPLES = 50_000
_TAIL = 0.005
_LEAST_BACKGROUND = 0.02
_LESION_MARGIN = 2  # Voxels.


def _background(image: np.ndarray, padding: np.ndarray) -> np.ndarray | None:
    """Where a scan holds the one exact value of most of its corners, or of its view's rim, as masking leaves it."""
    if padding.any():
        rim = image[dilated(padding) & ~padding]
    else:
        rim = np.array([image[corner] for corner in itertools.product((0, -1), repeat=image.ndim)])
    values, counts = np.unique(rim, return_counts=True)
    value = float(values[counts.argmax()])
    if equal(rim, value).mean() < 0.5:
        return None
    # An opening leaves out tissue that merely happens to have this value.
    blank = equal(image, value) & ~padding
    mask = dilated(~dilated(~(blank | padding)), 2) & blank
    return mask if _LEAST_BACKGROUND * mask.size < mask.sum() < (~padding).sum() else None


def _scaled(image: np.ndarray, measured: np.ndarray, *, from_zero: bool = False) -> np.ndarray:
    """Intensities on [0, 1], whatever the scale of the ``measured`` ones, with the rare extremes clipped."""
    low, high = np.quantile(sampled(measured, _SAMPLES), [_TAIL, 1 - _TAIL]).tolist()
    if high <= low:
        low, high = float(measured.min()), float(measured.max())
    low = min(low, 0) if from_zero else low
    return (image.clip(low, high) - low) / ((high - low) or 1.0)


def _normalised(image: np.ndarray, padding: np.ndarray, background: np.ndarray | None) -> np.ndarray:
    """The value of a background is a program's choice, so it sets no scale, and becomes black."""
    if background is None or is_drawing(tissue := image[~(padding | background)]):
        return _scaled(image, image[~padding])
    result = _scaled(image, tissue, from_zero=True)
    # Unless the anatomy fades into it, as ink does into a white page.
    above = (image[background][0] - tissue.max()) / np.ptp(tissue)
    result[background] = (
        -0.1 < above < 0.5 and image[dilated(background) & ~(background | padding)].mean() > tissue.mean()
    )
    return result


def _masked(scan: Scan, box: Box, padding: np.ndarray) -> np.ndarray:
    """The padding in a box of the scan, with what lies outside the mask."""
    name = f"the mask of {scan.name}"
    masked = with_label(scan, scan.mask, name, scan.label_affine)
    inside = Volume(cast(torch.Tensor, masked.label)[None] != 0, cast(Grid, masked.label_grid))
    kept, in_view = inside.resample(scan.grid, mode="nearest")
    padding = padding | ~(kept[0] & in_view).numpy()[box]
    if padding.all():
        raise ValueError(f"There is nothing to register in {name}. A mask must not be zero where the anatomy is.")
    return padding


def registration_image(
    scan: Scan, channel: int | None = None, device: Any = None, lesion_labels: Collection[int] = ()
) -> RegistrationImage:
    """One channel of a scan, with its labels. Lesions are no class of those, and like padding are not compared.

    Nor is anything where the scan's mask is zero.
    """
    values = scan.channel(channel).numpy()
    box, padding = field_of_view(values)
    border = margins(box, values.shape)
    values = values[box]
    padding = surround(values, padding) if scan.mask is None else _masked(scan, box, padding)
    background = _background(values, padding)
    image = np.pad(continued(_normalised(values, padding, background), padding), border, "edge")
    excluded, label = np.pad(padding, border, constant_values=True), None
    if scan.label is not None and scan.label_grid is not None:
        label = Volume(scan.label[None], scan.label_grid)
    if label and lesion_labels:
        lesion = torch.isin(label.values, label.values.new_tensor(list(lesion_labels)))
        covered, in_view = Volume(lesion, label.grid).resample(scan.grid, mode="nearest")
        label = Volume(label.values * ~lesion, label.grid)
        excluded |= dilated((covered[0] & in_view).numpy(), _LESION_MARGIN)

    def volume(array: np.ndarray) -> Volume:
        return Volume(torch.from_numpy(array)[None].to(device, torch.float32), scan.grid)

    foreground_mask = None
    # A stroke on a blank page, or a solid shape, has nothing but its outline.
    if background is not None and scan.grid.dims == 3:
        outside = dilated(background) | padding
        if not outside.all() and np.ptp(values[~outside]):
            foreground_mask = volume(~(np.pad(outside, border) | excluded))
    return RegistrationImage(
        volume(image), volume(~excluded) if excluded.any() else None, label and label.to(device), foreground_mask
    )
