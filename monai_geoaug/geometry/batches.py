"""Take a collated batch apart into images, and put one together. MONAI's own way costs more than a small warp."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import TraceKeys
from torch import Tensor
from torch.utils.data import default_collate

from monai_geoaug.geometry import images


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
    listed = isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
    return value[n] if listed and len(value) == count else value


def joined(items: Sequence[Tensor], values: Tensor, like: Any) -> Tensor:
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
