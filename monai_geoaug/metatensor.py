"""Take a collated batch apart into images, and put one together. MONAI's own way costs more than a small warp."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, get_track_meta
from monai.transforms.lazy.functional import apply_pending_transforms
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import default_collate

from monai_geoaug.geometry import images
from monai_geoaug.geometry.images import Image


def split(batch: Any, name: str) -> list[Tensor]:
    """Each (channels, *spatial) image of a batch, with its own share of the metadata."""
    values = images.voxels(batch)
    if values.ndim not in (4, 5) or not len(values):
        raise ValueError(
            f"Expected {name} to be a (batch, channels, *spatial) 2D or 3D batch, not of shape {tuple(values.shape)}."
        )
    if not isinstance(batch, MetaTensor):
        return list(values.unbind())
    # One image with a batch axis added, as by image[None], keeps its uncollated metadata.
    collated = batch.affine.ndim == 3
    if not collated and len(values) > 1 and "filename_or_obj" in batch.meta:
        raise ValueError(
            f"All {len(values)} images of {name} share one image's metadata, as after torch.stack. Collate them with "
            "monai.data.DataLoader or list_data_collate."
        )
    items: list[Tensor] = []
    for n, part in enumerate(values.unbind()):
        item = images.with_metadata(part, batch)
        if collated:
            item.meta = {key: _share(value, n, len(values)) for key, value in item.meta.items()}
            history = batch.applied_operations[n] if len(batch.applied_operations) == len(values) else []
            item.applied_operations = list(history) if isinstance(history, list) else []
        item.is_batch = False
        items.append(item)
    return items


def _share(value: Any, n: int, count: int) -> Any:
    if isinstance(value, list) and value and all(isinstance(each, Tensor) and each.shape == (count,) for each in value):
        return [each[n] for each in value]  # A tuple is collated into one tensor for each of its places.
    listed = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    return value[n] if listed and len(value) == count else value


def collate(items: Sequence[Tensor], values: Tensor, like: Any) -> Tensor:
    """The items' ``values`` as a batch, with their affines and histories, and the other metadata of ``like``."""
    if not all(isinstance(item, MetaTensor) for item in items):
        return values
    described: Any = items
    if not (isinstance(like, MetaTensor) and like.affine.ndim == 3):
        like = MetaTensor(values)
        like.meta = default_collate([item.meta for item in described])
    batch = images.with_metadata(values, like)
    batch.meta["affine"] = torch.stack([item.affine for item in described])
    batch.applied_operations = [item.applied_operations or TraceKeys.NONE for item in described]
    batch.is_batch = True
    return batch


def prepare_image(image: Any, key: Hashable) -> Tensor:
    """The image as a tensor, with lazy operations applied. Whether it has metadata is unchanged."""
    if not isinstance(image, Image):
        raise TypeError(
            f"{key!r} holds a {type(image).__name__}, not an image. Put LoadImaged ahead of this transform."
        )
    if not isinstance(image, MetaTensor):
        image = images.voxels(image)
    elif image.pending_operations:
        image = apply_pending_transforms(images.with_metadata(image.as_tensor(), image, pending=True), None)
    return image


@functools.cache
def _blank(axes: int) -> MetaTensor:
    """The metadata that MONAI gives a plain tensor."""
    return MetaTensor(torch.empty((0,) * axes, device="cpu"))


def as_output(values: Tensor, like: Tensor, regrid: Any = None) -> Tensor:
    """``values`` as a MONAI transform returns them: a new MetaTensor, unless metadata is switched off."""
    if not get_track_meta():
        return values
    return images.with_metadata(values, like if isinstance(like, MetaTensor) else _blank(like.ndim), regrid)
