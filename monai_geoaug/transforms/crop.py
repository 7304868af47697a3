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
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.grid import moved
from monai_geoaug.kernels import Padding
from monai_geoaug.models.loading import ModelLike
from monai_geoaug.models.route import fetch, realise
from monai_geoaug.transforms import centres
from monai_geoaug.transforms.base import Sample
from monai_geoaug.transforms.deform import RandGeodesicDeformd
from monai_geoaug.transforms.keys import grid_beside, ready


class RandGeodesicCropd(RandGeodesicDeformd, MultiSampleTrait):
    """Class-balanced patches, each under a deformation of its own. Only the patches' voxels are resampled.

    A centre is drawn as ``RandCropByPosNegLabeld`` draws it, and the patch is cut around wherever the deformation
    takes that voxel. Near a face, the centre moves inwards only as far as it keeps its class.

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
        if min(pos, neg) < 0 or pos + neg == 0 or num_samples < 1:
            raise ValueError(
                f"pos and neg must be odds, and num_samples at least 1, not {pos}, {neg} and {num_samples}."
            )
        if (fg_indices_key is None) != (bg_indices_key is None):
            raise ValueError("Give fg_indices_key and bg_indices_key together.")
        self.label_key, self.image_key, self.image_threshold = label_key, image_key, image_threshold
        self.pos_ratio, self.num_samples = pos / (pos + neg), num_samples
        self.index_keys = fg_indices_key, bg_indices_key

    def __call__(self, data: Mapping[Hashable, Any]) -> list[dict[Hashable, Any]]:
        rest = {key: value for key, value in data.items() if key not in self.index_keys}
        if not self._given(data):
            return [dict(rest) for _ in range(self.num_samples)]
        rng, sample = self._generator(), self._sample_of(data)
        points = self._centres(data, sample, rng)
        requests = [self._request(sample, rng) if rng.random_sample() < self.prob else None for _ in points]
        drawn = iter(realise([request for request in requests if request], self.model.folds))
        deformations = [
            self._detailed(sample, request, next(drawn), rng) if request else Deformation.affine(sample.placed.grid)
            for request in requests
        ]
        return [{**rest, **self._patch(sample, deformations[n], point, n)} for n, point in enumerate(points)]

    def _output_grid(self, grid: Grid) -> Grid:
        return grid

    def _padding_back(self, padding: Padding) -> Padding:
        return 0.0

    def _patch(self, sample: Sample, deformation: Deformation, point: np.ndarray, index: int) -> dict[Hashable, Tensor]:
        start = torch.tensor(point[:, None], dtype=torch.float32)
        centre = kernels.map_points(deformation.pull.inverse(), start)[:, 0].double().numpy()
        ontos = {}
        for key, grid in sample.grids.items():
            size, middle = self._size(grid), moved(grid.world_to_voxel, centre)
            # Rounding errors must not blur a patch that is not deformed.
            middle = np.where(np.abs(middle - middle.round()) < 1e-2, middle.round(), middle)
            ontos[key] = grid.window(middle - np.array(size) // 2, size)
        patch = self._resampled(sample, deformation, ontos)
        for image in patch.values():
            if isinstance(image, MetaTensor):
                image.meta[ImageMetaKey.PATCH_INDEX] = index  # SaveImaged tells patches apart by it.
        return patch

    def _pools(self, data: Mapping[Hashable, Any], sample: Sample) -> tuple[Sequence[centres.Pool], Grid]:
        """The foreground and the background, and the grid that they are on."""
        labels = (key for key in sample.images if self._readings[key].mode != "bilinear")
        key = next(labels, None) if self.label_key is None else self.label_key
        grid = sample.grids.get(key, sample.placed.grid)
        if key not in sample.grids and key in data:
            grid = grid_beside(ready(data[key], key), key, next(iter(sample.images.values())), sample.placed)
        if all(name is not None and name in data for name in self.index_keys):
            return [centres.listed_pool(data[name]) for name in self.index_keys], grid

        def values(name: Hashable) -> Tensor:
            if name not in data:
                raise KeyError(
                    f"RandGeodesicCropd needs {name!r} to choose centres, but the sample has only {list(data)}."
                )
            image = images.voxels(
                sample.images[name] if name in sample.images else ready(data[name], name, self.device)
            )
            if image[0].numel() != math.prod(grid.shape) or not sample.grids.get(name, grid).matches(grid):
                raise ValueError(
                    f"Centres are chosen on the grid of {key!r}, but {name!r} lies on another. Resample it to that "
                    "grid with ResampleToMatchd, or leave image_key out."
                )
            return images.in_dims(image, grid)

        label = torch.zeros((), device=sample.device).expand(1, *grid.shape) if key is None else values(key)
        pools = centres.label_pools(
            label, None if self.image_key is None else values(self.image_key), self.image_threshold
        )
        return (pools[1], pools[1]) if key is None else pools, grid

    def _centres(self, data: Mapping[Hashable, Any], sample: Sample, rng: np.random.RandomState) -> np.ndarray:
        """(num_samples, dims) world points of the input. If a class has no voxel, the other stands in."""
        pools, grid = self._pools(data, sample)
        pools, size = list(pools), self._size(grid)
        classes = (rng.random_sample(self.num_samples) >= self.pos_ratio).astype(int).tolist()
        proposed = torch.stack([centres.propose(pools[n], grid.shape, size, rng) for n in classes])
        voxels, *signatures = fetch([proposed, *(points for points, _ in sample.placed.checks)])
        sample.placed.confirm(signatures)
        for row, wanted in enumerate(classes):
            for n in (wanted, 1 - wanted):
                if voxels[row, 0] == centres.NOT_FOUND:
                    pools[n] = centres.enumerated(pools[n])
                    voxels[row] = centres.propose(pools[n], grid.shape, size, rng).cpu()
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
        return moved(grid.voxel_to_world, voxels.double().numpy())


RandGeodesicCropD = RandGeodesicCropDict = RandGeodesicCropd
