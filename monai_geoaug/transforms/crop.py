"""Deformed patches, cut straight from the whole volume."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MultiSampleTrait
from monai.utils import ImageMetaKey
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.augment import centres
from monai_geoaug.augment.sample import Sample
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.grid import transform_points
from monai_geoaug.geometry.resampling import Warp
from monai_geoaug.io import MAX_VOXELS
from monai_geoaug.kernels import Padding
from monai_geoaug.metatensor import prepare_image
from monai_geoaug.models.loading import ModelLike
from monai_geoaug.transforms.base import Plan
from monai_geoaug.transforms.deform import RandGeodesicDeformd

_MOST_PATCHES = 65_536


class RandGeodesicCropd(RandGeodesicDeformd, MultiSampleTrait):
    """Class-balanced patches, each under a deformation of its own. Only the patches' voxels are resampled.

    A centre is drawn as ``RandCropByPosNegLabeld`` draws it, and the patch is cut around wherever the deformation
    takes that voxel. As in MONAI, a patch near a face moves inwards, so as to stay inside the volume.

    Args:
        keys: channel-first 2D or 3D images.
        model: as for ``RandGeodesicDeformd``.
        spatial_size: the patch's shape. It may exceed the image's, and is then padded.
        label_key: the labels whose foreground and background are balanced; by default the first key with labels.
            Without any, centres are uniform.
        pos: with ``neg``, the odds of a foreground centre.
        neg: the odds of a background centre.
        num_samples: how many patches to return, as a list.
        image_key: an image that limits the background to where it exceeds ``image_threshold``.
        image_threshold: see ``image_key``.
        fg_indices_key: where ``FgBgToIndicesd`` left the foreground's indices. The patches do not keep them.
        bg_indices_key: likewise for the background.
        prob: how often a patch is deformed. The others are plain crops.
        options: any other keyword of ``RandGeodesicDeformd``.

    Returns:
        A call returns a list of ``num_samples`` dictionaries.

    Raises:
        ValueError: an argument is out of range, or no voxel can be a centre.
        PlacementError: as for ``RandGeodesicDeformd``.

    Example::

        RandGeodesicCropd(["image", "label"], model, spatial_size=(96, 96, 96), label_key="label", num_samples=4)
    """

    def __init__(
        self,
        keys: KeysCollection,
        model: ModelLike = None,
        *,
        spatial_size: Sequence[int] | int,
        label_key: Hashable | None = None,
        pos: float = 1.0,
        neg: float = 1.0,
        num_samples: int = 1,
        image_key: Hashable | None = None,
        image_threshold: float = 0.0,
        fg_indices_key: Hashable | None = None,
        bg_indices_key: Hashable | None = None,
        prob: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(keys, model, prob, spatial_size=spatial_size, **options)
        odds = min(pos, neg) >= 0 and 0 < pos + neg < math.inf
        if not (odds and num_samples in range(1, _MOST_PATCHES + 1)):
            raise ValueError(
                f"pos and neg must be odds, and num_samples from 1 to {_MOST_PATCHES}, "
                f"not {pos}, {neg} and {num_samples}."
            )
        if (fg_indices_key is None) != (bg_indices_key is None):
            raise ValueError("Give fg_indices_key and bg_indices_key together.")
        self.label_key, self.image_key, self.image_threshold = label_key, image_key, image_threshold
        self.pos_ratio, self.num_samples = pos / (pos + neg), int(num_samples)
        self.index_keys = fg_indices_key, bg_indices_key

    def __call__(self, data: Mapping[Hashable, Any]) -> list[dict[Hashable, Any]]:
        rest = {key: value for key, value in data.items() if key not in self.index_keys}
        if not self._given(data):
            return [dict(rest) for _ in range(self.num_samples)]
        rng, sample, augmenter = self._generator(), self._located(data, self._items(data)), self.augmenter
        (points, grid), whole = self._centres(data, sample, rng), sample.location.grid
        draws = [rng.random_sample() < self.prob and augmenter.draw(sample, rng, onto=whole) for _ in points]
        outcomes = iter(augmenter.integrate([draw for draw in draws if draw], rng))
        deformations = [next(outcomes).deformation if draw else Deformation.affine(whole) for draw in draws]
        patches, _ = self._applied(
            [self._patch(sample, *each, grid) for each in zip(deformations, points, strict=True)]
        )
        for index, patch in enumerate(patches):
            for image in patch.values():
                if isinstance(image, MetaTensor):
                    image.meta[ImageMetaKey.PATCH_INDEX] = index  # SaveImaged tells patches apart by it.
        return [{**rest, **patch} for patch in patches]

    def _padding_back(self, padding: Padding) -> Padding:
        return 0.0

    def _patch(self, sample: Sample, deformation: Deformation, voxel: np.ndarray, chosen_on: Grid) -> Plan:
        """The patch around where a voxel goes: moved inwards as far as it takes to lie inside the volume."""
        grid = sample.location.grid
        size = np.array(self.augmenter.output_shape(grid))
        spare = np.array(grid.shape) - size
        low, high = (size // 2 + np.where(spare < 0, spare // 2, end) for end in (0, spare))
        voxel = transform_points(grid.world_to_voxel @ chosen_on.voxel_to_world, voxel)
        push = deformation.voxel_map(grid, grid).inverse()
        start = torch.tensor(voxel.clip(low, high)[:, None], dtype=torch.float32)
        middle = kernels.map_points(push, start)[:, 0].double().numpy().clip(low, high)
        warps = {}
        for key, own in sample.grids.items():
            shape, centre = (
                self.augmenter.output_shape(own),
                transform_points(own.world_to_voxel @ grid.voxel_to_world, middle),
            )
            # Rounding errors must not blur a patch that is not deformed.
            centre = np.where(np.abs(centre - centre.round()) < 1e-2, centre.round(), centre)
            warps[key] = Warp(deformation.pull, own, own.window(centre - np.array(shape) // 2, shape))
        return Plan(sample.items, warps, deformation, sample.location)

    def _pools(self, data: Mapping[Hashable, Any], sample: Sample) -> tuple[Sequence[centres.Pool], Grid]:
        """The foreground and the background, and the grid that they are on."""
        labels = (key for key, item in sample.items.items() if item.is_label)
        key = next(labels, None) if self.label_key is None else self.label_key
        grid = sample.grids.get(key, sample.location.grid)
        if key not in sample.grids and key in data:
            label = prepare_image(data[key], key)
            grid = sample.location.grid_of(label, key, is_label=True, label_affine=self.augmenter.label_affine)
        if all(name is not None and name in data for name in self.index_keys):
            return [centres.listed_pool(data[name]) for name in self.index_keys], grid

        def values(name: Hashable) -> Tensor:
            if name not in data:
                raise KeyError(
                    f"RandGeodesicCropd needs {name!r} to choose centres, but the sample has only {list(data)}."
                )
            image = images.voxels(sample.items[name].image if name in sample.items else prepare_image(data[name], name))
            if image[0].numel() != math.prod(grid.shape) or not sample.grids.get(name, grid).matches(grid):
                raise ValueError(
                    f"Centres are chosen on the grid of {key!r}, but {name!r} lies on another. Resample it to that "
                    "grid with ResampleToMatchd, or leave image_key out."
                )
            return images.in_dims(image, grid)

        image = None if self.image_key is None else values(self.image_key)
        place = "cpu" if image is None else image.device
        label = torch.zeros((), device=place).expand(1, *grid.shape) if key is None else values(key)
        pools = centres.label_pools(label, image, self.image_threshold)
        return (pools[1], pools[1]) if key is None else pools, grid

    def _centres(
        self, data: Mapping[Hashable, Any], sample: Sample, rng: np.random.RandomState
    ) -> tuple[np.ndarray, Grid]:
        """(num_samples, dims) voxels, and their grid. If a class has no voxel, the other stands in."""
        pools, grid = self._pools(data, sample)
        pools = list(pools)
        if self.num_samples * math.prod(self.augmenter.output_shape(grid)) > MAX_VOXELS:
            raise ValueError(f"num_samples patches of spatial_size are above the limit of {MAX_VOXELS:,} voxels.")
        classes = (rng.random_sample(self.num_samples) >= self.pos_ratio).astype(int).tolist()
        voxels = torch.cat([centres.propose(pools[n], grid.shape, rng) for n in classes]).cpu().numpy()
        for row, wanted in enumerate(classes):
            for n in (wanted, 1 - wanted):
                if voxels[row] == centres.NOT_FOUND:
                    pools[n] = centres.enumerated(pools[n])
                    voxels[row] = centres.propose(pools[n], grid.shape, rng).item()
        lowest = int(voxels.min())
        if lowest == centres.OUTSIDE:
            raise ValueError(
                f"{self.index_keys} list voxels of a larger image than this one. Put FgBgToIndicesd after every step "
                "that changes the grid."
            )
        if lowest == centres.NOT_FOUND:
            raise ValueError(
                "There is no voxel to centre a patch on: no foreground, and nothing above image_threshold."
            )
        return np.stack(np.unravel_index(voxels, grid.shape), 1), grid


RandGeodesicCropD = RandGeodesicCropDict = RandGeodesicCropd
