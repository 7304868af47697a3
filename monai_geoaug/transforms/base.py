"""What every random transform adds to an ``Augmenter``: MONAI's metadata, history and inverse."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.augment.affine_ranges import AffineRanges, Range
from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.sample import Item, Sample, as_batch
from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.geometry.provenance import grid_in
from monai_geoaug.geometry.resampling import Warp
from monai_geoaug.kernels import Padding
from monai_geoaug.kernels.transfer import as_device, on_device
from monai_geoaug.metatensor import as_output
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.models.random import RandomGeodesics
from monai_geoaug.placement.cache import TieCache
from monai_geoaug.placement.locate import Location
from monai_geoaug.transforms import records
from monai_geoaug.transforms.randomness import SeededTransform


class Plan(NamedTuple):
    """What becomes of one sample's items. A skipped one has no ``location``, and ``warps`` only to crop or pad it."""

    items: Mapping[Hashable, Item]
    warps: Mapping[Hashable, Warp]
    deformation: Deformation | None = None
    location: Location | None = None


class GeodesicTransform(SeededTransform):
    """What the array, dictionary, batch and crop transforms share. ``RandGeodesicDeformd`` explains the arguments."""

    def __init__(
        self, model: ModelLike, prob: float, ranges: Sequence[Range], device: str | torch.device | None, **options: Any
    ) -> None:
        if not 0 <= prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {prob}.")
        SeededTransform.__init__(self, prob)
        self.model, self.device = as_model(model), as_device(device)
        self._cache = None if isinstance(self.model, RandomGeodesics) else TieCache()
        self.augmenter = Augmenter(model=self.model, affine=AffineRanges(*ranges), device=self.device, **options)

    def _deformed(self, samples: Sequence[Sample], rng: np.random.RandomState) -> list[Plan]:
        outcomes = self.augmenter.integrate([self.augmenter.draw(sample, rng) for sample in samples], rng)
        return [
            Plan(items, self.augmenter.warps(grids, outcome.deformation), outcome.deformation, location)
            for (items, grids, location), outcome in zip(samples, outcomes, strict=True)
        ]

    def _skipped(self, items: Mapping[Hashable, Item], *, among_deformed: bool = False) -> Plan:
        if not (items and (among_deformed or self.augmenter.spatial_size is not None)):
            return Plan(items, {})
        grids = {key: grid_in(item.image, self.model.dims) for key, item in items.items()}
        still = Deformation.affine(next(iter(grids.values())))
        return Plan(items, self.augmenter.warps(grids, still), still)

    def _padding_back(self, padding: Padding) -> Padding:
        """A fill value is meant for the image, not for a prediction that is inverted with its record."""
        return padding if isinstance(padding, str) else "border"

    def _applied(
        self, plans: Sequence[Plan], batch: Mapping[Hashable, Item] | None = None
    ) -> tuple[list[dict[Hashable, Tensor]], dict[Hashable, Tensor]]:
        """Each plan's results, and their voxels as one batch. Without a ``batch``, all plans are for one sample."""
        batch = batch or as_batch(plans[0].items)
        if plans[0].warps:
            values = self.augmenter.apply(batch, [plan.warps for plan in plans])
        else:
            values = {key: on_device(item.image, self.device) for key, item in batch.items()}
        results = [{key: self._result(plan, key, values[key][n]) for key in values} for n, plan in enumerate(plans)]
        return results, values

    def _result(self, plan: Plan, key: Hashable, values: Tensor) -> Tensor:
        (image, mode, padding), warp, record = plan.items[key], plan.warps.get(key), None
        result = as_output(values, image, warp and warp.grid.indices_of(warp.onto))
        if plan.deformation and warp and (plan.location or warp.onto is not warp.grid):
            frame, back = plan.location and plan.location.frame, self._padding_back(padding)
            record = records.Record(plan.deformation, warp.grid, warp.onto, Grid.of(result), back, frame)
        return records.push(result, self, self.model.fingerprint, record, mode)

    @staticmethod
    def deformation_of(image: Tensor) -> Any:
        """The ``Deformation`` that a geodesic transform last applied to an image, as for moving landmarks.

        Args:
            image: a result of the transform, or a collated batch of them, with its history.

        Returns:
            The deformation, or None if the sample was skipped. A batch gives a list, with one for each item.

        Raises:
            ValueError: no geodesic transform is in the image's history.

        Example::

            landmarks = RandGeodesicDeformd.deformation_of(sample["image"]).map_points(landmarks)
        """
        history = image.applied_operations if isinstance(image, MetaTensor) else []
        if history and not isinstance(history[0], dict):
            return list(map(records.last_deformation, history))
        return records.last_deformation(history)

    def _undone(self, given: Mapping[Hashable, Any]) -> dict[Hashable, Tensor]:
        return records.undo([given], {}, self, self.model.fingerprint)[0][0]
