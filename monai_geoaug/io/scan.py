"""One scan in memory, checked and ready to register."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms.lazy.functional import apply_pending_transforms
from torch import Tensor

from monai_geoaug.geometry.grid import Grid
from monai_geoaug.geometry.images import Image, file_name, in_dims, voxels
from monai_geoaug.geometry.provenance import LabelAffine, companion_grid, lacks_channels
from monai_geoaug.io import files
from monai_geoaug.io.labels import class_map
from monai_geoaug.io.reading import read_image


@dataclass(frozen=True, eq=False)
class Scan:
    """An image and, where it has one, its segmentation. A volume of one slice is 2D.

    Attributes:
        name: what messages call it.
        image: (channels, *grid.shape), finite float32 on the CPU. It may share memory with the tensor it came from.
        grid: where the image's voxels lie.
        source: the image as it was given or preprocessed, with its metadata.
        label: (*label_grid.shape) int32 classes, with background 0.
        label_grid: where the label's voxels lie.
        label_source: the label as it was given or read, with its channels and its metadata.
        mask: a path or an image that is zero where the scan is not to be compared.
        label_affine: where that lies if it has the image's shape and another header.
        scan_id: its id, if the cohort has an ``id_key``.
        group: its class, as ``group_name`` writes it.
    """

    name: str
    image: Tensor
    grid: Grid
    source: Image
    label: Tensor | None = None
    label_grid: Grid | None = None
    label_source: Image | None = None
    mask: Any = None
    label_affine: LabelAffine = None
    scan_id: str | None = None
    group: str | None = None

    @property
    def is_colour(self) -> bool:
        """Whether it is taken for an RGB or RGBA picture."""
        return self.grid.dims == 2 and len(self.image) in (3, 4)

    def channel(self, channel: int | None = None) -> Tensor:
        """The (*spatial) intensities to register. ``None`` is a colour picture's brightness, or else channel 0."""
        count = len(self.image)
        if channel is None and self.is_colour:
            return self.image[:3].mean(0)
        if not 0 <= (channel or 0) < count:
            raise ValueError(f"{self.name} has {count} channel(s), so channel={channel} must be from 0 to {count - 1}.")
        values = self.image[channel or 0]
        if count > 1 and values.min() == values.max():
            raise ValueError(f"Channel {channel or 0} of {self.name} is constant. Pick another with channel=.")
        return values


def as_scan(image: Any, name: str = "the image", label: Any = None, label_affine: LabelAffine = None) -> Scan:
    """A path, a list of paths (one a channel), or a channel-first tensor or array, as a ``Scan``.

    ``name`` is what errors call an image in memory; a file goes by its path. A ``label`` is given in the same ways, and
    may lie on another grid if both have an affine.
    """
    name = files.first_path(image, name)
    scan = _checked(load_image(image, name), name)
    return scan if label is None else with_label(scan, label, f"the label of {name}", label_affine)


def load_image(image: Any, name: str, kind: files.Kind = None) -> Image:
    """An image in memory, on the CPU and with its lazy operations applied."""
    if files.paths_in(image):
        return read_image(image, kind)
    if not isinstance(image, Image):
        raise TypeError(f"Expected {name} to be a path, a tensor or an array, not {type(image).__name__}.")
    if isinstance(image, MetaTensor) and image.pending_operations:
        image = apply_pending_transforms(copy.deepcopy(image), None)  # It empties the queue of the image it is given.
    if isinstance(image, np.ndarray) or image.device.type == "cpu":
        return image
    values = voxels(image).cpu()
    return MetaTensor(values, meta=image.meta) if isinstance(image, MetaTensor) else values


def _checked(image: Image, name: str) -> Scan:
    if isinstance(image, MetaTensor) and lacks_channels(image):
        raise ValueError(
            f"{name}, a volume of shape {tuple(image.shape)}, has no channel axis yet. "
            "Add EnsureChannelFirstd after loading."
        )
    try:
        grid = Grid.of(image).flattened()
    except ValueError as error:
        raise ValueError(f"Cannot use {name}. {error}") from None
    values = in_dims(voxels(image).detach(), grid).float().contiguous()
    # NaN propagates to both extremes, so one pass finds both faults.
    ranges = [tuple(map(float, torch.aminmax(channel))) for channel in values]
    if not all(math.isfinite(low) and math.isfinite(high) for low, high in ranges):
        raise _not_finite(name, int((~values.isfinite()).sum()))
    if all(low == high for low, high in ranges):
        raise ValueError(f"{name} is constant, so it shows no anatomy. Check the file and its preprocessing.")
    return Scan(name, values, grid, image)


def with_label(scan: Scan, label: Any, name: str, label_affine: LabelAffine) -> Scan:
    """The scan with a label, which is given as to ``as_scan``."""
    name = files.first_path(label) or file_name(label, name)
    label = load_image(label, name, "label")
    if not isinstance(label, MetaTensor) and label.shape == scan.grid.shape:
        label = label[None]
    try:
        grid = companion_grid(label, scan.source, scan.grid, name=name, is_label=True, label_affine=label_affine)
    except ValueError as error:
        raise type(error)(f"Cannot use {name} with {scan.name}. {error}") from None
    scan = replace(scan, label_grid=grid, label_source=label)
    if (values := label_values(scan)).dtype.kind == "f" and not np.isfinite(values).all():
        raise _not_finite(name, np.count_nonzero(~np.isfinite(values)))
    return replace(scan, label=voxels(class_map(values)))


def label_values(scan: Scan) -> np.ndarray:
    """The (channels, *label_grid.shape) values of a scan's segmentation, as it was given."""
    values, grid = voxels(cast(Image, scan.label_source)).detach(), cast(Grid, scan.label_grid)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy().reshape(-1, *grid.shape)


def _not_finite(name: str, count: int | np.integer) -> ValueError:
    return ValueError(f"{name} has {count:,} NaN or infinite voxel(s). Replace them, as SignalFillEmptyd does.")
