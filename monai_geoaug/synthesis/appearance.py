"""Unlabelled scans that lend their appearance to labelled ones (Shen et al., section 4.2)."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug import kernels
from monai_geoaug.atlas.recognition import row_in
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.filters import gaussian_windows, linear_windows
from monai_geoaug.geometry.provenance import PlacementError
from monai_geoaug.io import Cohort, Scan
from monai_geoaug.kernels import Source
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.placement.locate import locate
from monai_geoaug.placement.tie import Tie

_WINDOW = 1.5  # The sigma of a comparison, in the template's voxels.
_FLAT = 0.03  # Local variance below this share of the whole image's is noise, on which two scans need not agree.
_AGREEMENT = 0.3, 0.6  # Local similarity: no trust below the first, and full trust from the second.
_BRIGHTNESS = 1.2, 0.8  # Likewise for the gap between local means, in standard deviations of the image.
_QUIET_SECONDS = 5


class AppearanceSource(NamedTuple):
    """One unlabelled scan: its (channels, *spatial) voxels on a grid, and its template, pose and forward map."""

    name: str
    values: Tensor
    grid: Grid
    group: int
    pose: np.ndarray
    forward: Tensor


class AppearanceSources:
    """Scans whose voxels and maps are one tensor, which loader workers share. They can be sent only some 250."""

    def __init__(self, sources: Sequence[AppearanceSource]) -> None:
        tensors = [tensor for source in sources for tensor in (source.values, source.forward)]
        self._all, self._shapes = torch.cat([each.flatten() for each in tensors]), [each.shape for each in tensors]
        self._starts = np.cumsum([0, *(each.numel() for each in tensors)]).tolist()
        self._places = [(source.name, source.grid, source.group, source.pose) for source in sources]
        self.names, self.groups = [source.name for source in sources], np.array([source.group for source in sources])

    def __getitem__(self, index: int) -> AppearanceSource:
        name, grid, group, pose = self._places[index]
        values, forward = (
            self._all[self._starts[n] : self._starts[n + 1]].view(self._shapes[n]) for n in (2 * index, 2 * index + 1)
        )
        return AppearanceSource(name, values, grid, group, pose, forward)

    def __deepcopy__(self, memo: dict[int, Any]) -> AppearanceSources:
        return self


def _source(model: FittedModel, scan: Scan, row: int | None, device: torch.device | None) -> AppearanceSource:
    tie = model.tie(scan.source, device=device) if row is None else model.member(row)
    if row is not None and row in model.fitted.outliers(tie.group):
        raise PlacementError("It matched the template far worse than the other scans of the fit.")
    grid = locate(model, scan.source, tie=tie).grid
    return AppearanceSource(scan.name, scan.image, grid, tie.group, tie.pose, tie.maps[0])


def appearance_sources(
    model: FittedModel, cohort: Cohort, device: torch.device | None, progress: bool
) -> AppearanceSources:
    """The scans of a cohort that register well. Those that were in the fit are only looked up."""
    sources, faults = [], []
    for n, scan in enumerate(tqdm(cohort, "Unlabelled scans", unit="scan", delay=_QUIET_SECONDS, disable=not progress)):
        try:
            sources.append(_source(model, scan, row_in(model.fitted, cohort, n), device))
        except PlacementError as error:
            faults.append(f"{scan.name}: {error}")
    if not sources:
        raise PlacementError(f"None of the unlabelled scans could be registered. The first is {faults[0]}")
    if faults:
        warnings.warn(
            f"{len(faults)} of {len(cohort)} unlabelled scans are left out. The first is {faults[0]}", stacklevel=3
        )
    return AppearanceSources(sources)


def _points(
    model: FittedModel, source: AppearanceSource, tie: Tie, deformation: Deformation, onto: Grid, like: Tensor
) -> Tensor:
    """The source's voxel for each of ``onto``: back along the geodesic, into the template, and out to the source."""
    space, world = model.fitted.atlases[tie.group].space, np.eye(onto.dims + 1)
    pull = deformation.pull.between(onto.voxel_to_world, np.linalg.inv(tie.pose))
    points = kernels.map_grid(pull._replace(displacement=kernels.upload(pull.displacement, like)), onto.shape).flatten(
        1
    )
    inward = space.as_map(kernels.upload(space.shoot(tie.momenta).inverse[0], points))
    points = kernels.map_points(inward, points)
    outward = space.as_map(kernels.upload(source.forward, points)).between(
        world, source.grid.world_to_voxel @ source.pose
    )
    return kernels.map_points(outward, points).view(-1, *onto.shape)


def _moments(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    axes, mass = tuple(range(1, values.ndim)), weight.sum().clamp(min=1)
    mean = (values * weight).sum(axes, keepdim=True) / mass
    return mean, (((values - mean).square() * weight).sum(axes, keepdim=True) / mass).sqrt().clamp(min=1e-12)


def _ramp(values: Tensor, none: float, full: float) -> Tensor:
    return ((values - none) / (full - none)).clamp(0, 1)


def _trust(own: Tensor, lent: Tensor, sigmas: np.ndarray) -> Tensor:
    """From 0 to 1, where two standardised images show the same structure, by the terms of SSIM."""
    shape = own.shape[1:]
    sizes = [min(max(round(n / sigma), 1), n) for n, sigma in zip(shape, sigmas, strict=True)]
    windows = [gaussian_windows(*axis, own) for axis in zip(shape, sizes, sigmas, strict=True)]
    first, second, squares, product = (
        kernels.along_axes(values, windows) for values in (own, lent, own.square() + lent.square(), own * lent)
    )
    similarity = (2 * (product - first * second) + _FLAT) / (squares - first.square() - second.square() + _FLAT)
    trust = (_ramp(similarity, *_AGREEMENT) * _ramp((first - second).abs(), *_BRIGHTNESS)).mean(0)
    return kernels.along_axes(trust, [linear_windows(*axis, own) for axis in zip(sizes, shape, strict=True)])


def transfer_appearance(
    model: FittedModel,
    source: AppearanceSource,
    tie: Tie,
    deformation: Deformation,
    warped: Tensor,
    onto: Grid,
    *,
    mask: bool,
    rescale: bool,
    sharpen: bool,
) -> Tensor:
    """``warped``, the scan of ``tie`` as ``deformation`` left it on ``onto``, with the source's intensities.

    The source is resampled once. The scan keeps its own voxels beyond the source's field of view, and with ``mask``
    also where the two disagree. ``rescale`` gives each of the source's channels the scan's mean and deviation.
    """
    if len(source.values) != len(warped):
        raise ValueError(
            f"The unlabelled scan {source.name} has {len(source.values)} channel(s), but the sample has {len(warped)}. "
            "Pass the pipeline's preprocessing as transform=."
        )
    own = warped.float()
    points = _points(model, source, tie, deformation, onto, own)
    lent = kernels.sample(Source(kernels.upload(source.values, own)), points)
    lent = images.sharpened(lent) if sharpen else lent
    weight = kernels.inside(points, source.grid.shape).float()
    (mean, deviation), (lent_mean, lent_deviation) = _moments(own, weight), _moments(lent, weight)
    standard = (lent - lent_mean) / lent_deviation
    if mask:
        voxel = model.fitted.atlases[tie.group].template.grid.spacing.mean()
        weight *= _trust((own - mean) / deviation, standard, _WINDOW * np.maximum(voxel / onto.spacing, 1))
    result = torch.lerp(own, standard * deviation + mean if rescale else lent, weight)
    if not warped.is_floating_point():
        limits = torch.iinfo(warped.dtype)
        result = result.round_().clamp_(limits.min, limits.max)
    return result.to(warped.dtype)
