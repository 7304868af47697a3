"""The one path from a scan's images to deformed ones: locate, draw, integrate, apply."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from monai.utils import ensure_tuple
from torch import Tensor

from monai_geoaug.augment import integration
from monai_geoaug.augment.affine_ranges import AffineRanges
from monai_geoaug.augment.detail import with_detail
from monai_geoaug.augment.in_plane import InPlane, slice_axis
from monai_geoaug.augment.integration import Draw, FoldCount, Outcome
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import LABEL_KEYS, Item, Sample, as_batch
from monai_geoaug.checks import whole
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.grid import flat_axis
from monai_geoaug.geometry.provenance import LabelAffine, check_label_affine, companion_grid, kept_metadata
from monai_geoaug.geometry.resampling import Warp, resample
from monai_geoaug.io import MAX_VOXELS
from monai_geoaug.kernels.transfer import on_device
from monai_geoaug.placement.cache import TieCache
from monai_geoaug.placement.locate import OnFailure, Registry, check_on_failure, locate
from monai_geoaug.placement.tie import Tie

type Sizes = Sequence[int] | int | None

_MOST_TARGETS, _MOST_T = 100_000, 1000


class Prior(Registry, Protocol):
    """What an ``Augmenter`` needs of a model."""

    @property
    def folds(self) -> FoldCount: ...
    def draw(
        self, tie: Tie, rng: np.random.RandomState, t_range: Sequence[float] | None, num_targets: int | None
    ) -> GeodesicPath: ...


@dataclass(frozen=True, kw_only=True)
class Augmenter:
    """Deforms samples with a model. It holds no random state. ``RandGeodesicDeformd`` explains the fields.

    A call takes the last three steps in turn. They are separate for those who work between them: the crop chooses its
    window after ``integrate``, the inferer picks among paths, and joint training brings its own.
    """

    model: Prior
    t_range: Sequence[float] | None = None
    num_targets: int | None = None
    affine: AffineRanges | None = None
    detail: float = 0.0
    sharpen: bool = False
    in_plane: InPlane = "auto"
    on_failure: OnFailure = "random"
    spatial_size: Sizes = None
    label_affine: LabelAffine = None
    device: torch.device | None = None

    def __post_init__(self) -> None:
        t_range, count = self.t_range, self.num_targets
        pair = isinstance(t_range, Sequence | np.ndarray) and len(t_range) == 2
        if t_range is not None and not (pair and all(abs(t) <= _MOST_T for t in t_range) and t_range[0] <= t_range[1]):
            raise ValueError(
                f"t_range must be a (low, high) pair within +-{_MOST_T}, such as (0, 1.5), not {t_range!r}."
            )
        if count is not None:
            whole("num_targets", count, 1, _MOST_TARGETS)
        if not (isinstance(self.detail, numbers.Real) and 0 <= self.detail < math.inf):
            raise ValueError(f"detail must be a number from 0 up, such as 1, not {self.detail!r}.")
        if not all(isinstance(size, numbers.Integral | None) for size in ensure_tuple(self.spatial_size)):
            raise ValueError(f"spatial_size takes whole numbers of voxels, not {self.spatial_size!r}.")
        if self.in_plane not in ("auto", True, False):
            raise ValueError(f"in_plane must be 'auto', True or False, not {self.in_plane!r}.")
        check_on_failure(self.on_failure)
        check_label_affine(self.label_affine)

    def locate(
        self, items: Mapping[Hashable, Item], *, spare: Any = None, cache: TieCache | None = None, **how: Any
    ) -> Sample:
        """Place a scan by its intensities, or by a ``spare`` image if only labels are to move. See ``locate``.

        With a ``cache``, an unseen scan is registered, unless there are only labels to go by.
        """
        scans = [item.image for item in items.values() if not item.is_label] or [spare] * (spare is not None)
        candidates = [*scans, *(item.image for item in items.values() if item.is_label)]
        image = candidates[0]
        if how.get("tie") is None and not kept_metadata(image):
            image = next(filter(kept_metadata, candidates), image)
        if scans and image is not scans[0] and self.model.look_up(image, how.get("scan_id")) is None:
            image = scans[0]
        others = [each for each in scans if each is not image]
        location = locate(
            self.model, image, others=others, cache=cache if scans else None, on_failure=self.on_failure, **how
        )
        if not scans and location.tie.signature.numel() and location.frame is None and kept_metadata(image):
            # A label without its image lies on the scan that was tied by the same rule.
            name, view = images.file_name(image, "The label"), location.tie.view
            grid = companion_grid(image, None, view, name=name, is_label=True, label_affine=self.label_affine)
            location = location._replace(grid=grid)
        grids = {
            key: location.grid_of(
                item.image, key, is_label=item.is_label or key in LABEL_KEYS, label_affine=self.label_affine
            )
            for key, item in items.items()
        }
        return Sample(items, grids, location)

    def draw(
        self, sample: Sample, rng: np.random.RandomState, *, path: GeodesicPath | None = None, onto: Grid | None = None
    ) -> Draw:
        """Make a draw's random choices, on the host, for a result on ``onto``. A given ``path`` is not drawn."""
        tie, grid, image, _ = sample.location
        path = path or self.model.draw(tie, rng, self.t_range, self.num_targets)
        normal = None if image is None else images.normal_axis(image, grid)
        axis = slice_axis(grid, self.in_plane)
        motion = self.affine.draw(rng, grid, normal, axis) if self.affine else None
        return Draw(sample, path, onto or self.output_grid(grid), motion, axis)

    def integrate(self, draws: Sequence[Draw], rng: np.random.RandomState) -> list[Outcome]:
        """Shoot the draws without a fold, and add their detail."""
        outcomes = integration.integrate(draws)
        if self.detail:
            outcomes = [with_detail(*each, self.detail, rng) for each in zip(draws, outcomes, strict=True)]
        self.model.folds.add(outcomes)
        return outcomes

    def warps(self, grids: Mapping[Hashable, Grid], deformation: Deformation) -> dict[Hashable, Warp]:
        """Each key's warp from its grid onto its output grid."""
        return {key: Warp(deformation.pull, grid, self.output_grid(grid)) for key, grid in grids.items()}

    def apply(self, batch: Mapping[Hashable, Item], warps: Sequence[Mapping[Hashable, Warp]]) -> dict[Hashable, Tensor]:
        """Resample (batch, channels, *spatial) images once, on ``device``. A batch of one serves every warp."""
        values = {key: on_device(item.image, self.device) for key, item in batch.items()}
        amount = images.INTERPOLATION_BLUR * self.sharpen
        sources = [
            images.source_of(values[key].expand(len(warps), *values[key].shape[1:]), item.mode, item.padding, amount)
            for key, item in batch.items()
        ]
        results = resample(sources, [[own[key] for own in warps] for key in batch])
        return {key: images.shaped_like(result, values[key]) for key, result in zip(batch, results, strict=True)}

    def __call__(
        self, samples: Sequence[Sample], rng: np.random.RandomState, draws: Sequence[Draw] | None = None
    ) -> list[dict[Hashable, Tensor]]:
        """Each sample's images as plain tensors, under its one of ``draws`` or else a new one."""
        outcomes = self.integrate(draws or [self.draw(sample, rng) for sample in samples], rng)
        batches = (
            self.apply(as_batch(sample.items), [self.warps(sample.grids, outcome.deformation)])
            for sample, outcome in zip(samples, outcomes, strict=True)
        )
        return [{key: values[0] for key, values in batch.items()} for batch in batches]

    def output_shape(self, grid: Grid) -> tuple[int, ...]:
        """``spatial_size`` for this grid. As in MONAI, an entry that is not positive keeps the image's own."""
        sizes = ensure_tuple(self.spatial_size)
        if len(sizes) == 3 and grid.dims == 2 and 1 in sizes:
            sizes = tuple(np.delete(sizes, flat_axis(sizes)))
        if len(sizes) not in (1, grid.dims):
            raise ValueError(f"spatial_size {self.spatial_size} does not suit an image of shape {grid.shape}.")
        shape = [int(n) if n and n > 0 else own for n, own in zip(sizes * grid.dims, grid.shape, strict=False)]
        if math.prod(shape) > MAX_VOXELS:
            raise ValueError(f"spatial_size {self.spatial_size} is above the limit of {MAX_VOXELS:,} voxels.")
        return tuple(shape)

    def output_grid(self, grid: Grid) -> Grid:
        """The grid cropped or padded about its centre to ``spatial_size``."""
        if self.spatial_size is None or (shape := self.output_shape(grid)) == grid.shape:
            return grid
        return grid.window(np.array(grid.shape) // 2 - np.array(shape) // 2, shape)
