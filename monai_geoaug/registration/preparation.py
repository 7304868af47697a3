"""From a scan as it comes to what is registered of it."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.io import Scan
from monai_geoaug.registration.volume import Subject, Volume

_SAMPLES = 50_000
_TAIL = 0.005
_LEAST_BACKGROUND = 0.02
_LESION_MARGIN = 2  # Voxels.


def _spread(mask: Tensor, combine: Callable[..., Tensor], forward: bool) -> Tensor:
    """Combine each voxel with its neighbour on one side, along every axis in turn."""
    for axis, size in enumerate(mask.shape):
        grown = mask.clone()
        combine(grown.narrow(axis, int(forward), size - 1), mask.narrow(axis, int(not forward), size - 1))
        mask = grown
    return mask


def _dilated(mask: Tensor, voxels: int) -> Tensor:
    for forward in (True, False) * voxels:
        mask = _spread(mask, Tensor.logical_or_, forward)
    return mask


def _background(image: Tensor) -> Tensor | None:
    """Where a scan holds the one exact value of most of its corners, as masking and padding leave it."""
    corners = torch.stack([image[corner] for corner in itertools.product((0, -1), repeat=image.ndim)])
    value = corners.mode().values
    if (corners == value).sum() * 2 < len(corners):
        return None
    # An opening leaves out tissue that merely happens to have this value.
    mask = _spread(_spread(image == value, Tensor.logical_and_, True), Tensor.logical_or_, False)
    return mask if mask.count_nonzero() > _LEAST_BACKGROUND * mask.numel() else None


def _is_flat(image: Tensor, outside: Tensor) -> bool:
    """Whether an image has at most one value, apart from ``outside``."""
    return bool(image.masked_fill(outside, -torch.inf).max() <= image.masked_fill(outside, torch.inf).min())


def _normalised(image: Tensor, background: Tensor | None) -> Tensor:
    """Intensities on [0, 1], whatever their scale, with the rare extremes clipped."""
    flat = image.flatten()
    low, high = np.quantile(flat[:: (len(flat) // _SAMPLES) | 1].cpu().numpy(), [_TAIL, 1 - _TAIL])
    if high <= low:
        low, high = flat.min().item(), flat.max().item()
    image = (image - low).div_((high - low) or 1.0).clamp_(0, 1)
    # Normalising only the non-zero voxels, or padding a CT with zeros, leaves the background grey.
    return image if background is None else image.masked_fill_(background & (image < 1), 0)


def subject_of(
    scan: Scan, channel: int | None = None, device: Any = None, lesion_labels: Collection[int] = ()
) -> Subject:
    """One channel of a scan, with its labels. Lesions are no class of those, and are not to be compared."""
    values = scan.channel(channel).to(device)
    background = _background(values)
    image, label, excluded = Volume(_normalised(values, background)[None], scan.grid), None, None
    if scan.label is not None and scan.label_grid is not None:
        label = Volume(scan.label.to(device)[None], scan.label_grid)
    if label and lesion_labels:
        lesion = torch.isin(label.values, label.values.new_tensor(list(lesion_labels)))
        covered, in_view = Volume(lesion, label.grid).onto(scan.grid, mode="nearest")
        label, excluded = Volume(label.values * ~lesion, label.grid), _dilated(covered[0] & in_view, _LESION_MARGIN)

    def beyond(mask: Tensor | None) -> Volume | None:
        return None if mask is None else Volume((~mask)[None].float(), scan.grid)

    # A stroke on a blank page, or a solid shape, has nothing but its outline.
    if background is None or scan.grid.dims == 2 or _is_flat(values, outside := _dilated(background, 1)):
        return Subject(image, beyond(excluded), label)
    return Subject(image, beyond(excluded), label, beyond(outside | (False if excluded is None else excluded)))
