"""The path that every random transform takes: tie, draw, output grid, resample."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ensure_tuple
from torch import Tensor

from monai_geoaug.geometry import Deformation, Grid, Resampling, images
from monai_geoaug.geometry.grid import flat_axis
from monai_geoaug.geometry.motion import Motion, Range
from monai_geoaug.kernels import Padding
from monai_geoaug.models import placement
from monai_geoaug.models.base import Placed, check_draw_options
from monai_geoaug.models.detail import check_detail, with_detail
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.models.route import Request, realise
from monai_geoaug.transforms import keys, records
from monai_geoaug.transforms.keys import Reading
from monai_geoaug.transforms.randomness import SeededTransform

type Sizes = Sequence[int] | int | None


class Sample(NamedTuple):
    """The images of one scan that are to move together, ready and placed."""

    images: dict[Hashable, Tensor]
    readings: Mapping[Hashable, Reading]
    grids: dict[Hashable, Grid]
    placed: Placed
    device: torch.device


class GeodesicTransform(SeededTransform):
    """What the array, dictionary, batch and crop transforms share. ``RandGeodesicDeformd`` explains the arguments."""

    def __init__(
        self,
        model: ModelLike,
        prob: float,
        t_range: Sequence[float] | None,
        num_targets: int | None,
        ranges: tuple[Range, Range, Range],
        spatial_size: Sizes,
        device: str | torch.device | None,
        sharpen: bool,
        detail: float = 0.0,
    ) -> None:
        if not 0 <= prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {prob}.")
        if not all(size is None or isinstance(size, numbers.Integral) for size in ensure_tuple(spatial_size)):
            raise ValueError(f"spatial_size takes whole numbers of voxels, not {spatial_size!r}.")
        SeededTransform.__init__(self, prob)
        check_draw_options(t_range, num_targets)
        check_detail(detail)
        self.model, self.t_range, self.num_targets = as_model(model), t_range, num_targets
        self.spatial_size, self.device, self._motion = spatial_size, keys.as_device(device), Motion(*ranges)
        self.sharpen, self.detail = sharpen, detail

    def _sample(
        self,
        given: Mapping[Hashable, Any],
        readings: Mapping[Hashable, Reading],
        tie: Any,
        scan_id: Any,
        spare: Any = None,
    ) -> Sample:
        """Place a scan by its image, or by ``spare`` where only labels are to move."""
        ready = {key: keys.ready(image, key, self.device) for key, image in given.items()}
        candidates = [image for key, image in ready.items() if readings[key].mode == "bilinear"]
        if not candidates and isinstance(spare, images.Image):
            candidates.append(keys.ready(spare, "image"))
        candidates += [image for key, image in ready.items() if readings[key].mode != "bilinear"]
        if tie is None and not placement.kept_metadata(candidates[0]):
            candidates.sort(key=lambda image: not placement.kept_metadata(image))
        reference = candidates[0]
        if tie is None:
            found = ((image, self.model.look_up(image, scan_id)) for image in candidates)
            reference, tie = next((pair for pair in found if pair[1] is not None), (reference, None))
        placed = self.model.place(reference, tie)
        grids = {
            key: placed.grid if image is reference else keys.grid_beside(image, key, reference, placed)
            for key, image in ready.items()
        }
        return Sample(ready, readings, grids, placed, images.voxels(next(iter(ready.values()))).device)

    def _request(self, sample: Sample, rng: np.random.RandomState) -> Request:
        tie, grid, _ = sample.placed
        route = self.model.draw(tie, rng, self.t_range, self.num_targets)
        return Request(route, self._output_grid(grid), self._motion.draw(rng, grid))

    def _size(self, grid: Grid) -> tuple[int, ...]:
        """``spatial_size`` for this grid. As in MONAI, an entry that is not positive keeps the image's own."""
        sizes = ensure_tuple(self.spatial_size)
        if len(sizes) == 3 and grid.dims == 2 and 1 in sizes:
            sizes = tuple(np.delete(sizes, flat_axis(sizes)))
        if len(sizes) not in (1, grid.dims):
            raise ValueError(f"spatial_size {self.spatial_size} does not suit an image of shape {grid.shape}.")
        return tuple(
            int(size) if size and size > 0 else own for size, own in zip(sizes * grid.dims, grid.shape, strict=False)
        )

    def _output_grid(self, grid: Grid) -> Grid:
        if self.spatial_size is None or (size := self._size(grid)) == grid.shape:
            return grid
        return grid.window(np.array(grid.shape) // 2 - np.array(size) // 2, size)

    def _output_grids(self, sample: Sample) -> dict[Hashable, Grid]:
        return {key: self._output_grid(grid) for key, grid in sample.grids.items()}

    def _drawn(self, samples: Sequence[Sample], rng: np.random.RandomState) -> list[Deformation]:
        """A draw for each sample. They are shot together."""
        if not samples:
            return []
        for sample in samples:
            sample.placed.confirm()
        requests = [self._request(sample, rng) for sample in samples]
        drawn = realise(requests, self.model.folds)
        return [self._detailed(*draw, rng) for draw in zip(samples, requests, drawn, strict=True)]

    def _detailed(
        self, sample: Sample, request: Request, deformation: Deformation, rng: np.random.RandomState
    ) -> Deformation:
        if not self.detail:
            return deformation
        key = keys.edge_key(sample.images, sample.readings)
        image = images.in_dims(images.voxels(sample.images[key]), sample.grids[key])
        return with_detail(deformation, request, image, sample.grids[key], self.detail, rng, self.model.folds)

    def _deformed(self, samples: Sequence[Sample], rng: np.random.RandomState) -> list[dict[Hashable, Tensor]]:
        return [
            self._resampled(sample, deformation, self._output_grids(sample))
            for sample, deformation in zip(samples, self._drawn(samples, rng), strict=True)
        ]

    def _padding_back(self, padding: Padding) -> Padding:
        """A fill value is meant for the image, not for a prediction that is inverted with its record."""
        return padding if isinstance(padding, str) else "border"

    def _resampled(
        self, sample: Sample, deformation: Deformation, ontos: Mapping[Hashable, Grid]
    ) -> dict[Hashable, Tensor]:
        jobs = [
            Resampling(images.source_of(image, *sample.readings[key]), sample.grids[key], ontos[key])
            for key, image in sample.images.items()
        ]
        results = {}
        for (key, image), ((voxels, mode, padding), grid, onto), values in zip(
            sample.images.items(), jobs, deformation.resample(jobs), strict=True
        ):
            if self.sharpen and mode == "bilinear" and not deformation.is_identity():
                values = images.sharpened(values, padding=padding)
            results[key] = result = keys.output(images.shaped_like(values, voxels), image, grid.indices_of(onto))
            if isinstance(result, MetaTensor):
                usual = sample.placed and grid is sample.placed.grid and voxels.ndim == values.ndim
                seen = onto if usual and placement.kept_metadata(image) else Grid.of(result)
                warp = records.Warp(deformation, grid, onto, seen, self._padding_back(padding))
                records.push(result, self, self.model.fingerprint, warp, mode)
        return results

    def _skipped(self, given: Mapping[Hashable, Any], readings: Mapping[Hashable, Reading]) -> dict[Hashable, Tensor]:
        """The images as they are, but for ``spatial_size`` and ``device``."""
        results: dict[Hashable, Tensor] = {}
        for key, image in given.items():
            image = keys.ready(image, key, self.device)
            grid = None if self.spatial_size is None else placement.grid_in(image, self.model.dims)
            if grid is None or self._output_grid(grid) is grid:
                results[key] = records.push(keys.output(images.voxels(image), image), self, self.model.fingerprint)
            else:
                sample = Sample({key: image}, readings, {key: grid}, None, image.device)  # type: ignore[arg-type]
                results.update(self._resampled(sample, Deformation.affine(grid), {key: self._output_grid(grid)}))
        return results

    @staticmethod
    def deformation_of(image: Tensor) -> Deformation | None:
        """The deformation that a geodesic transform last applied to an image, as for landmarks; None if it skipped."""
        return records.last_deformation(image)

    def _undone(self, given: Mapping[Hashable, Any]) -> dict[Hashable, Tensor]:
        return records.undo(given, self, self.model.fingerprint)
