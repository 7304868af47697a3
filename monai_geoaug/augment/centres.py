"""Choose class-balanced patch centres, on the labels' own device and at a cost that does not grow with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import images

NOT_FOUND, OUTSIDE = -1, -2
"""In place of a centre: no voxel of the class was met, or its list is of a larger image."""

_PROBES = 4096


class Pool(NamedTuple):
    """The voxels of one class: a test of flat indices, or of all voxels, and their list where it is known."""

    holds: Callable[[Any], Tensor]
    device: torch.device
    listed: Tensor | None = None


def listed_pool(indices: Any) -> Pool:
    """The pool of the flat indices that ``FgBgToIndicesd`` leaves."""
    listed = images.voxels(indices if isinstance(indices, Tensor) else np.asarray(indices))
    return Pool(lambda flat: torch.isin(flat, listed), listed.device, listed)


def label_pools(label: Tensor, image: Tensor | None, threshold: float) -> tuple[Pool, Pool]:
    """Foreground and background as MONAI's ``map_binary_to_indices`` has them."""
    label = label[1:] if len(label) > 1 else label

    def read(values: Tensor, flat: Tensor | None) -> Tensor:
        if flat is not None and values.is_contiguous():
            return images.picked(values.flatten(1), [flat])
        return images.picked(values, () if flat is None else torch.unravel_index(flat, values.shape[1:]))

    def foreground(flat: Tensor | None) -> Tensor:
        return (read(label, flat) != 0).any(0)

    def background(flat: Tensor | None) -> Tensor:
        return ~foreground(flat) if image is None else ~foreground(flat) & (read(image, flat) > threshold).any(0)

    return Pool(foreground, label.device), Pool(background, label.device)


def propose(pool: Pool, shape: Sequence[int], rng: np.random.RandomState) -> Tensor:
    """A uniform draw from the pool, as a (1,) flat index on its device; or else ``NOT_FOUND`` or ``OUTSIDE``."""
    like = torch.empty(0, dtype=torch.int64, device=pool.device)
    if pool.listed is None:
        probes = kernels.upload(rng.randint(math.prod(shape), size=_PROBES, dtype=np.int64), like)
        found = pool.holds(probes)
        return torch.where(found.any(), probes.gather(0, found.byte().argmax()[None]), NOT_FOUND)
    if not len(pool.listed):
        return like.new_full((1,), NOT_FOUND)
    flat = pool.listed[rng.randint(len(pool.listed))][None].long()
    return torch.where(pool.listed[-1] < math.prod(shape), flat, OUTSIDE)


def enumerated(pool: Pool) -> Pool:
    """The pool with its voxels listed, for a class too rare for probes to find."""
    return pool if pool.listed is not None else pool._replace(listed=pool.holds(None).flatten().nonzero()[:, 0])
