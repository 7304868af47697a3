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
_SHIFTS = np.linspace(1, 0, 9)


class Pool(NamedTuple):
    """The voxels of one class: a test of flat indices, or of all voxels, and their list where it is known."""

    holds: Callable[[Any], Tensor]
    device: torch.device
    listed: Tensor | None = None


def listed_pool(indices: Any) -> Pool:
    """The pool of the sorted flat indices that ``FgBgToIndicesd`` leaves."""
    listed = images.voxels(indices if isinstance(indices, Tensor) else np.asarray(indices))

    def holds(flat: Tensor) -> Tensor:
        return listed[torch.searchsorted(listed, flat.to(listed.dtype)).clamp(max=len(listed) - 1)] == flat

    return Pool(holds, listed.device, listed)


def label_pools(label: Tensor, image: Tensor | None, threshold: float) -> tuple[Pool, Pool]:
    """Foreground and background as MONAI's ``map_binary_to_indices`` has them."""
    label = label[1:] if len(label) > 1 else label

    def read(values: Tensor, flat: Tensor | None) -> Tensor:
        if flat is not None and values.is_contiguous():
            return images.picked(values.flatten(1), [flat])
        return images.picked(values, () if flat is None else _unravelled(flat, values.shape[1:]).unbind())

    def foreground(flat: Tensor | None) -> Tensor:
        return (read(label, flat) != 0).any(0)

    def background(flat: Tensor | None) -> Tensor:
        return ~foreground(flat) if image is None else ~foreground(flat) & (read(image, flat) > threshold).any(0)

    return Pool(foreground, label.device), Pool(background, label.device)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _unravelled(flat: Tensor, shape: Sequence[int]) -> Tensor:
    """(dims, n) indices from (n,) flat ones."""
    strides, sizes = kernels.upload(np.array([_strides(shape), shape])[..., None], flat)
    return flat // strides % sizes


def _pulled_in(pool: Pool, flat: Tensor, shape: Sequence[int], size: Sequence[int]) -> Tensor:
    """A voxel's indices, moved towards where the whole patch would lie in the image, while it keeps its class."""
    bounds = [(p // 2, n - p + p // 2) if p <= n else (n // 2, n // 2) for n, p in zip(shape, size, strict=True)]
    low, high, strides = kernels.upload(np.array([*zip(*bounds, strict=True), _strides(shape)])[..., None], flat)
    voxel = _unravelled(flat, shape)
    tried = voxel + ((voxel.clamp(low, high) - voxel) * kernels.upload(_SHIFTS, flat.float())).round().long()
    return tried.index_select(1, pool.holds((tried * strides).sum(0)).byte().argmax()[None])[:, 0]


def propose(pool: Pool, shape: Sequence[int], size: Sequence[int], rng: np.random.RandomState) -> Tensor:
    """A uniform draw from the pool, as (dims,) indices on its device; or else ``NOT_FOUND`` or ``OUTSIDE``."""
    like = torch.empty(0, dtype=torch.int64, device=pool.device)
    if pool.listed is None:
        probes = kernels.upload(rng.randint(math.prod(shape), size=_PROBES, dtype=np.int64), like)
        found = pool.holds(probes)
        flat, sound, fault = probes.gather(0, found.byte().argmax()[None]), found.any(), NOT_FOUND
    elif len(pool.listed):
        flat = pool.listed[rng.randint(len(pool.listed))][None].long()
        sound, fault = pool.listed[-1] < math.prod(shape), OUTSIDE
    else:
        return like.new_full((len(shape),), NOT_FOUND)
    return torch.where(sound, _pulled_in(pool, flat, shape, size), fault)


def enumerated(pool: Pool) -> Pool:
    """The pool with its voxels listed, for a class too rare for probes to find."""
    return pool if pool.listed is not None else pool._replace(listed=pool.holds(None).flatten().nonzero()[:, 0])
