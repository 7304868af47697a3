"""Multi-scale LDDMM registration by geodesic shooting (Shen et al., equation 1)."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import GaussianMetric, Grid, Metric, ShapeSpace
from monai_geoaug.geometry.filters import linear_windows
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.geometry.metric import metric_config, metric_from
from monai_geoaug.kernels import Source
from monai_geoaug.registration.label_loss import label_loss
from monai_geoaug.registration.lbfgs import minimise
from monai_geoaug.registration.similarity import MEASURES, Similarity
from monai_geoaug.registration.volume import RegistrationImage

CELLS_PER_STEP = 2.5
"""How far a step may carry a point while images are matched, which needs less accuracy than a draw."""


@dataclass(frozen=True, kw_only=True)
class RegistrationSettings:
    """How scans are registered. Nothing here is in mm or voxels of a scan: lengths follow the anatomy's size.

    Attributes:
        similarity: ``"lncc"`` (local correlation), ``"ssd"`` (squared differences) or ``"mi"`` (mutual information).
        metric: which deformations count as smooth.
        regularity: the weight of the geodesic's energy against the similarity.
        label_weight: the weight of the labels' overlap, where both scans have labels. Zero ignores labels.
        window: the sigma of the local correlation's window, in voxels of each level.
        evaluations: the most gradient evaluations at each level, coarsest first. Each level doubles the resolution.
            For a pair, the last sets the steps of the flow that takes that level's place.

    Raises:
        ValueError: a setting is out of range.

    Example::

        register("ct.nii.gz", "mri.nii.gz", settings=RegistrationSettings(similarity="mi"))
    """

    similarity: Similarity = "lncc"
    metric: Metric = field(default_factory=GaussianMetric)
    regularity: float = 50.0
    label_weight: float = 1.0
    window: float = 2.0
    evaluations: tuple[int, ...] = (10, 14, 12)

    def __post_init__(self) -> None:
        object.__setattr__(self, "evaluations", tuple(self.evaluations))
        if self.similarity not in MEASURES:
            raise ValueError(f"similarity must be one of {sorted(MEASURES)}, not {self.similarity!r}.")
        if not (self.regularity > 0 and self.window > 0 and self.label_weight >= 0 and self.evaluations):
            raise ValueError(f"regularity and window must be positive, with at least one level of evaluations: {self}")

    def config(self) -> dict[str, Any]:
        """The settings as JSON holds them."""
        return {**asdict(self), "metric": metric_config(self.metric)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> RegistrationSettings:
        return cls(**{**config, "metric": metric_from(config["metric"])})


class Level(NamedTuple):
    """One scale: where the images are compared, and where the geodesic is shot. Both span the same box."""

    grid: Grid
    space: ShapeSpace
    evaluations: int


def levels(space: ShapeSpace, spacing: np.ndarray | float, evaluations: Sequence[int]) -> list[Level]:
    """Coarse to fine, ending on ``space`` with images of this spacing along its axes."""
    result, finest = [], float(np.prod(spacing) ** (1 / np.size(spacing)))
    for n, count in enumerate(evaluations[::-1]):
        voxel = min(finest * 2**n, max(space.size / 10, finest))
        grid = space.lattice.respaced(np.maximum(voxel, spacing) if n else spacing, least=4)
        coarser = n and 1.5 * voxel > space.lattice.spacing.max()
        result.append(Level(grid, space.with_cell(1.5 * voxel) if coarser else space, count))
    return result[::-1]


def _match_level(
    moving: RegistrationImage,
    fixed_batch: Sequence[RegistrationImage],
    level: Level,
    momenta: Tensor,
    settings: RegistrationSettings,
) -> Tensor:
    grid, space, evaluations = level
    pulls = [space.as_map(inverse) for inverse in space.shoot(momenta).inverse]
    images, weights = map(torch.stack, zip(*(fixed.resample(grid) for fixed in fixed_batch), strict=True))
    weights *= torch.stack([moving.resample(grid, pull)[1] for pull in pulls])
    loss = MEASURES[settings.similarity](images, weights, settings.window)
    source = moving.image.downsample(grid.spacing.min())
    guide = None
    if moving.label and settings.label_weight and any(fixed.label for fixed in fixed_batch):
        guide = label_loss(moving.label, [fixed.label for fixed in fixed_batch], pulls, grid)
    upsample = [linear_windows(*sizes, images) for sizes in zip(space.lattice.shape, grid.shape, strict=True)]

    def locator(on: Grid) -> Callable[[Tensor], Tensor]:
        """From (batch, dims, *lattice) displacements to the (dims, batch, *shape) voxels of ``on`` that are shown."""
        cells_to_voxels = homogeneous((on.world_to_voxel @ space.lattice.voxel_to_world)[:-1, :-1])
        unmoved = kernels.transform(on.world_to_voxel @ grid.voxel_to_world, kernels.indices(grid.shape, images))
        return lambda inverse: (
            kernels.along_axes(kernels.transform(cells_to_voxels, inverse.transpose(0, 1)), upsample) + unmoved[:, None]
        )

    in_source, in_grid = locator(source.grid), locator(grid)

    def objective(momenta: Tensor) -> Tensor:
        inverse = space.shoot(momenta, space.steps(momenta, cells_per_step=CELLS_PER_STEP)).inverse
        total = loss(kernels.sample(Source(source.values), in_source(inverse))[0])
        if guide:
            total = total + settings.label_weight * guide(in_grid(inverse))
        return total + settings.regularity * momenta.square().flatten(1).sum(1)

    return minimise(objective, momenta, evaluations=evaluations, reach=0.3 * grid.spacing.min() / space.size)


def descend(
    moving: RegistrationImage,
    fixed_batch: Sequence[RegistrationImage],
    scales: Sequence[Level],
    settings: RegistrationSettings,
    start: Tensor | None = None,
) -> Tensor:
    """The (batch, dims, *band) momenta whose geodesics carry ``moving`` onto each of ``fixed_batch``.

    All are in one world already: see ``align``.
    """
    momenta = (
        moving.image.values.new_zeros(len(fixed_batch), *scales[0].space.momentum_shape) if start is None else start
    )
    for level in scales:
        momenta = _match_level(moving, fixed_batch, level, level.space.adopt(momenta), settings)
    return momenta


def match(
    moving: RegistrationImage,
    fixed_batch: Sequence[RegistrationImage],
    scales: Sequence[Level],
    settings: RegistrationSettings,
    start: Tensor | None = None,
) -> Tensor:
    """``descend``, to momenta whose lattice maps do not fold."""
    momenta = descend(moving, fixed_batch, scales, settings, start)
    return torch.stack([unfolded(scales[-1].space, momentum) for momentum in momenta])


def unfolded(space: ShapeSpace, momentum: Tensor) -> Tensor:
    """``momentum``, with its shortest waves damped as far as it takes for its lattice map not to fold."""
    gain = space.root_gain(momentum)
    for _ in range(60):
        if not kernels.folds(space.shoot(momentum[None]).inverse[0]):
            return momentum
        momentum = momentum * (0.98 * gain**0.05)
    return torch.zeros_like(momentum)
