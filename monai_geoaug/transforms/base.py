"""The path that every random transform takes: tie, draw, output grid, resample."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ensure_tuple
from torch import Tensor

from monai_geoaug.augment.affine_ranges import AffineRanges, Range
from monai_geoaug.augment.detail import check_detail, with_detail
from monai_geoaug.augment.path import Draw, realise
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.grid import flat_axis
from monai_geoaug.geometry.provenance import LabelAffine, check_label_affine, grid_in, kept_metadata
from monai_geoaug.geometry.resampling import Warp, resample
from monai_geoaug.io import MAX_VOXELS
from monai_geoaug.kernels import Padding
from monai_geoaug.metatensor import as_output, prepare_image
from monai_geoaug.models.base import Location, check_draw_options
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.transforms import keys, records
from monai_geoaug.transforms.keys import Interpolation
from monai_geoaug.transforms.randomness import SeededTransform

type Sizes = Sequence[int] | int | None


class Sample(NamedTuple):
    """The images of one scan that are to move together, ready and placed."""

    images: dict[Hashable, Tensor]
    grids: dict[Hashable, Grid]
    location: Location
    reference: Tensor


class Draw(NamedTuple):
    """What becomes of some images: their deformation, or None if they are skipped, and the grids of the results."""

    images: Mapping[Hashable, Tensor]
    grids: Mapping[Hashable, Grid]
    ontos: Mapping[Hashable, Grid]
    deformation: Deformation | None = None
    location: Location | None = None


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
        label_affine: LabelAffine = None,
    ) -> None:
        if not 0 <= prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, not {prob}.")
        if not all(size is None or isinstance(size, numbers.Integral) for size in ensure_tuple(spatial_size)):
            raise ValueError(f"spatial_size takes whole numbers of voxels, not {spatial_size!r}.")
        SeededTransform.__init__(self, prob)
        check_draw_options(t_range, num_targets)
        check_detail(detail)
        check_label_affine(label_affine)
        self.model, self.t_range, self.num_targets = as_model(model), t_range, num_targets
        self.spatial_size, self.device, self._motion = spatial_size, keys.as_device(device), AffineRanges(*ranges)
        self.sharpen, self.detail, self.label_affine = sharpen, detail, label_affine

    def _sample(
        self,
        given: Mapping[Hashable, Any],
        readings: Mapping[Hashable, Interpolation],
        tie: Any,
        scan_id: Any,
        spare: Any = None,
    ) -> Sample:
        """Place a scan by its image, or by ``spare`` where only labels are to move."""
        ready = {key: prepare_image(image, key) for key, image in given.items()}
        candidates = [image for key, image in ready.items() if readings[key].mode == "bilinear"]
        if not candidates and isinstance(spare, images.Image):
            candidates.append(prepare_image(spare, "image"))
        candidates += [image for key, image in ready.items() if readings[key].mode != "bilinear"]
        if tie is None and not kept_metadata(candidates[0]):
            candidates.sort(key=lambda image: not kept_metadata(image))
        reference = candidates[0]
        if tie is None:
            found = ((image, self.model.look_up(image, scan_id)) for image in candidates)
            reference, tie = next((pair for pair in found if pair[1] is not None), (reference, None))
        location = self.model.place(reference, tie, scan_id)
        grids = {
            key: location.grid
            if image is reference
            else location.grid_of(image, reference, key, readings[key].mode != "bilinear", self.label_affine)
            for key, image in ready.items()
        }
        return Sample(prepare_image, grids, location, reference)

    def _request(self, sample: Sample, rng: np.random.RandomState) -> Draw:
        tie, grid, _ = sample.location
        path = self.model.draw(tie, rng, self.t_range, self.num_targets)
        return Draw(
            path, self._output_grid(grid), self._motion.draw(rng, grid, images.normal_axis(sample.reference, grid))
        )

    def _size(self, grid: Grid) -> tuple[int, ...]:
        """``spatial_size`` for this grid. As in MONAI, an entry that is not positive keeps the image's own."""
        sizes = ensure_tuple(self.spatial_size)
        if len(sizes) == 3 and grid.dims == 2 and 1 in sizes:
            sizes = tuple(np.delete(sizes, flat_axis(sizes)))
        if len(sizes) not in (1, grid.dims):
            raise ValueError(f"spatial_size {self.spatial_size} does not suit an image of shape {grid.shape}.")
        shape = tuple(
            int(size) if size and size > 0 else own for size, own in zip(sizes * grid.dims, grid.shape, strict=False)
        )
        if math.prod(shape) > MAX_VOXELS:
            raise ValueError(f"spatial_size {self.spatial_size} is above the limit of {MAX_VOXELS:,} voxels.")
        return shape

    def _output_grid(self, grid: Grid) -> Grid:
        if self.spatial_size is None or (size := self._size(grid)) == grid.shape:
            return grid
        return grid.window(np.array(grid.shape) // 2 - np.array(size) // 2, size)

    def _drawn(
        self, samples: Sequence[Sample], readings: Mapping[Hashable, Interpolation], rng: np.random.RandomState
    ) -> list[Draw]:
        """A draw for each sample. They are shot in threads."""
        draws = [self._request(sample, rng) for sample in samples]
        return [
            self._draw(sample, self._detailed(sample, readings, draw, deformation, rng))
            for sample, draw, deformation in zip(samples, draws, realise(draws, self.model.folds), strict=True)
        ]

    def _draw(self, sample: Sample, deformation: Deformation) -> Draw:
        ontos = {key: self._output_grid(grid) for key, grid in sample.grids.items()}
        return Draw(sample.images, sample.grids, ontos, deformation, sample.location)

    def _skipped(self, given: Mapping[Hashable, Any], *, alone: bool = True) -> Draw:
        """The images as they are, but for ``spatial_size``. Unless they are resampled they need no grid."""
        ready = {key: prepare_image(image, key) for key, image in given.items()}
        if alone and self.spatial_size is None:
            return Draw(prepare_image, {}, {})
        grids = {key: grid_in(image, self.model.dims) for key, image in ready.items()}
        return Draw(prepare_image, grids, {key: self._output_grid(grid) for key, grid in grids.items()})

    def _detailed(
        self,
        sample: Sample,
        readings: Mapping[Hashable, Interpolation],
        draw: Draw,
        deformation: Deformation,
        rng: np.random.RandomState,
    ) -> Deformation:
        if not self.detail:
            return deformation
        key = keys.edge_key(sample.images, readings)
        image = images.in_dims(images.voxels(sample.images[key]), sample.grids[key])
        return with_detail(deformation, draw, image, sample.grids[key], self.detail, rng, self.model.folds)

    def _padding_back(self, padding: Padding) -> Padding:
        """A fill value is meant for the image, not for a prediction that is inverted with its record."""
        return padding if isinstance(padding, str) else "border"

    def _applied(
        self,
        draws: Sequence[Draw],
        readings: Mapping[Hashable, Interpolation],
        batch: Mapping[Hashable, Tensor] | None = None,
    ) -> tuple[list[dict[Hashable, Tensor]], dict[Hashable, Tensor]]:
        """Each draw's results, and their voxels as one batch. Without a ``batch``, all draws are of the same images."""
        given = batch or {key: images.voxels(image)[None] for key, image in draws[0].images.items()}
        values = {key: keys.on_device(part, self.device) for key, part in given.items()}
        changed = [
            key
            for key in values
            if any(draw.deformation or draw.ontos.get(key) is not draw.grids.get(key) for draw in draws)
        ]
        deformations = [draw.deformation or Deformation.affine(draw.grids[changed[0]]) for draw in draws if changed]
        sharpen = images.INTERPOLATION_BLUR * self.sharpen
        sources = [
            images.source_of(values[key].expand(len(draws), *values[key].shape[1:]), *readings[key], sharpen)
            for key in changed
        ]
        warps = [
            [Warp(each.pull, draw.grids[key], draw.ontos[key]) for draw, each in zip(draws, deformations, strict=True)]
            for key in changed
        ]
        for key, result in zip(changed, resample(sources, warps), strict=True):
            values[key] = images.shaped_like(result, values[key])
        return [
            {
                key: self._recorded(draw, key, values[key][n], readings[key], deformations and deformations[n])
                for key in values
            }
            for n, draw in enumerate(draws)
        ], values

    def _recorded(self, draw: Draw, key: Hashable, values: Tensor, reading: Interpolation, deformation: Any) -> Tensor:
        image, grid, onto = draw.images[key], draw.grids.get(key), draw.ontos.get(key)
        if grid is None or onto is None or (onto is grid and not draw.deformation):
            return records.push(as_output(values, image), self, self.model.fingerprint)
        result, frame = as_output(values, image, grid.indices_of(onto)), draw.location and draw.location.frame
        if isinstance(result, MetaTensor):
            record = records.Record(
                deformation, grid, onto, Grid.of(result), self._padding_back(reading.padding), frame
            )
            records.push(result, self, self.model.fingerprint, record, reading.mode)
        return result

    @staticmethod
    def deformation_of(image: Tensor) -> Any:
        """The deformation that a geodesic transform last applied to an image, as for landmarks; None if it skipped.

        A collated batch gives a list, with one for each item.
        """
        history = image.applied_operations if isinstance(image, MetaTensor) else []
        if history and not isinstance(history[0], dict):
            return list(map(records.last_deformation, history))
        return records.last_deformation(history)

    def _undone(self, given: Mapping[Hashable, Any]) -> dict[Hashable, Tensor]:
        return records.undo([given], {}, self, self.model.fingerprint)[0][0]
