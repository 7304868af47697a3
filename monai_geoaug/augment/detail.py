"""Variation that is finer than a model's lattice can hold: structures swell and shrink, and their outlines waver."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.augment.integration import Draw, Outcome
from monai_geoaug.geometry import Deformation, Grid, images
from monai_geoaug.geometry.deformation import resample_field
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import Source

# Shares of the anatomy's size. First the lattice's cell, and the sigmas of an edge, a swelling and a waver.
_CELL, _EDGE, _SWELLING, _WAVER = 1 / 40, 1 / 36, 1 / 10, 1 / 15
_SWELLING_SPEED, _WAVER_SPEED = 1 / 70, 1 / 80
_FAINT = 0.1  # An edge whose squared slope is below this share of the mean moves less than others.
_OUTLYING = 2  # In widths of the range that holds 98% of the values. A hot spot must not make all other edges faint.
_MOST_POINTS = 1 << 18  # For an output that is far larger than the anatomy.
_SQUARINGS = 2
_WEAKER, _TRIES = 0.7, 6


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _matrices(points: int, cells: float) -> tuple[Tensor, ...]:
    """Along an axis with this many ``cells`` to the anatomy's size: a blur, its slope, and two sources of noise."""
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    blur = gaussian_windows(points, points, _EDGE * cells, like)
    spreads = (gaussian_windows(math.ceil(points / (sigma * cells)), points, 1, like) for sigma in (_SWELLING, _WAVER))
    return blur, torch.gradient(blur, dim=0)[0] * cells, *(rows / rows.norm(dim=1, keepdim=True) for rows in spreads)


def _noise(scales: np.ndarray, spreads: Sequence[Tensor], rng: np.random.RandomState) -> Tensor:
    """Smooth fields, one with each of the standard deviations ``scales``."""
    normal = rng.standard_normal((len(scales), *(rows.shape[1] for rows in spreads)))
    return kernels.along_short_axes(kernels.upload((normal.T * scales).T, spreads[0]), spreads)


def _normalised(image: Tensor) -> Tensor:
    """From 0 to 1, without outliers. What is not finite is 0."""
    values = image.numpy()
    finite = values.ravel() if (whole := np.isfinite(values)).all() else values[whole]
    if not finite.size or (low := finite.min()) == (high := finite.max()):
        return torch.zeros_like(image)
    ranked = np.sort(finite[:: finite.size // 2048 | 1])
    first, last = np.interp((0.01, 0.99), np.arange(len(ranked)) / max(len(ranked) - 1, 1), ranked)
    if reach := _OUTLYING * (last - first):
        low, high = max(low, first - reach), min(high, last + reach)
    return (image - float(low)).div_(float(high - low)).nan_to_num_(0, 0, 0).clamp_(0, 1)


def _velocity(image: Tensor, cells: np.ndarray, strength: float, rng: np.random.RandomState) -> Tensor:
    """A (dims, *lattice) field in cells. The swelling is across the edges, as the momentum of any registration is."""
    blur, slope, swelling, waver = zip(*map(_matrices, image.shape, cells.tolist(), strict=True), strict=True)
    across = [kernels.along_short_axes(image, [*blur[:n], own, *blur[n + 1 :]]) for n, own in enumerate(slope)]
    squares = across[0].square()
    for part in across[1:]:
        squares.addcmul_(part, part)
    steepness = kernels.along_short_axes(squares, blur)
    swell = steepness.add_(_FAINT * float(steepness.mean()) + 1e-6).rsqrt_()
    swell *= _noise(np.ones(1), swelling, rng)[0].clamp_(-2, 2)
    # Across a thin slab, anatomy would mostly be carried out of view.
    reach = np.minimum(cells, image.shape) * strength
    velocity = _noise(reach * _WAVER_SPEED, waver, rng)
    for total, part, length in zip(velocity, across, reach.tolist(), strict=True):
        total.addcmul_(part, swell, value=length * _SWELLING_SPEED)
    return velocity


def _subdivided(lattice: Grid, cell: float) -> Grid:
    """Into whole parts, so that a field on ``lattice`` stays the same function."""
    most = (_MOST_POINTS / math.prod(lattice.shape)) ** (1 / lattice.dims)
    parts = np.rint(lattice.spacing / cell).clip(1, max(math.floor(most), 1))
    shape = (np.subtract(lattice.shape, 1) * parts + 1).astype(int)
    return Grid(tuple(shape.tolist()), lattice.voxel_to_world @ homogeneous(np.diag(1 / parts)))


def edge_key(labels: Mapping[Hashable, bool]) -> Hashable:
    """The key whose edges detail follows, given which keys are labels."""
    for key, is_label in labels.items():
        if not is_label:
            return key
    raise ValueError(
        f"detail follows an image's edges, but none of {list(labels)} has the mode 'bilinear'. Deform the image and "
        "its labels with one transform."
    )


def with_detail(draw: Draw, outcome: Outcome, strength: float, rng: np.random.RandomState) -> Outcome:
    """The deformation of ``draw``, followed by a random flow across the edges that it leaves in one of the channels.

    The image is read only at the lattice's points. The rest is computed on the host. A flow that
    would fold the result is weakened until it does not.
    """
    key = edge_key({key: item.is_label for key, item in draw.sample.items.items()})
    grid, deformation = draw.sample.grids[key], outcome.deformation
    image = images.in_dims(images.voxels(draw.sample.items[key].image), grid)
    size, channel = draw.path.space.size * _scale(draw), rng.randint(len(image))
    lattice = _subdivided(draw.path.lattice_for(draw.grid), _CELL * size)
    with torch.no_grad(), kernels.full_precision():
        mapping = deformation.voxel_map(grid, lattice)
        (seen,) = kernels.warp(mapping, lattice.shape, [Source(image[channel, None])])
        step = _velocity(_normalised(seen[0].cpu().float()), size / lattice.spacing, strength / 2**_SQUARINGS, rng)
        pull = resample_field(deformation.pull._replace(displacement=deformation.pull.displacement.cpu()), lattice)
        for attempt in range(_TRIES):
            flow = step * _WEAKER**attempt if attempt else step
            for _ in range(_SQUARINGS):
                flow = kernels.compose(flow, flow)
            both = draw.restricted(pull._replace(displacement=kernels.compose(pull.displacement, flow)))
            if both and not kernels.folds(both.displacement):
                deformation = Deformation(both, deformation.source, deformation.target)
                break
    return outcome._replace(deformation=deformation, weakened=attempt > 0)


def _scale(draw: Draw) -> float:
    """Of the scan's anatomy, over the template's."""
    return abs(float(np.linalg.det(draw.path.tie.pose))) ** (1 / draw.grid.dims)
