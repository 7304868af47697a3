"""Label a scan from labelled ones that were registered to it, trusting each where its patches look alike."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid, images
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.kernels import LatticeMap, Source
from monai_geoaug.registration.similarity import local_correlation
from monai_geoaug.registration.volume import RegistrationImage, Volume

# Sigmas, in the scan's finest voxels: of a patch, of its surroundings, and of the brightness that is evened out.
_PATCH, _SURROUNDINGS, _SHADING = 0.6, 2.5, 6.0
_HALO = 8  # As far as the surroundings reach.
_SURROUNDINGS_WEIGHT = 0.3
_FLAT = 0.02  # Local variance below this share of the whole image's is not amplified.
_NOISE, _POWER = 0.01, 2.5  # A vote weighs (distance + noise) ** -power.
_STEP_WEIGHT = 0.7  # What is left of a vote from one voxel away.
_OUT_OF_VIEW = 1e-3
_BEYOND = 0.1  # How far past its faces a label still tells whether a region is annotated, as a share of its size.
_TILE = {2: 256, 3: 56}


class WarpedAtlas(NamedTuple):
    """A labelled scan, its classes numbered from a background of 0, and the map from another scan's world to its.

    A negative class, ``~guess``, has no vote. The guess stands only where no other atlas knows better.
    """

    scan: RegistrationImage
    label: Volume
    pull: LatticeMap


class Votes(NamedTuple):
    """The (2, *spatial) classes with the most and the second most votes, and their shares of all votes."""

    classes: Tensor
    shares: Tensor


def _windows(grid: Grid, sigma: float, values: Tensor) -> list[Tensor]:
    sigmas = sigma * grid.spacing.min() / grid.spacing
    return [gaussian_windows(n, n, own, values) for n, own in zip(values.shape[-grid.dims :], sigmas, strict=True)]


def blurred(values: Tensor, grid: Grid, sigma: float) -> Tensor:
    """(..., *spatial) values on a grid or on a box of it. ``sigma`` is in its finest voxels."""
    return kernels.along_axes(values, _windows(grid, sigma, values))


def _standardised(image: Tensor, grid: Grid) -> Tensor:
    """With about zero mean and unit variance everywhere, so that neither contrast nor a bias field counts."""
    detail = image - blurred(image, grid, _SHADING)
    return detail * (blurred(detail.square(), grid, _SHADING) + _FLAT * image.var() + 1e-12).rsqrt()


def agreement(scan: RegistrationImage, atlas: WarpedAtlas) -> float:
    """The local correlation of the two images in and around the atlas's structures: at most one."""
    grid = scan.grid
    (image, _), (warped, in_view) = scan.resample(grid), atlas.scan.resample(grid, atlas.pull)
    (classes,), labelled = atlas.label.resample(grid, atlas.pull, "nearest")
    near = blurred(((classes > 0) & labelled).float(), grid, _SURROUNDINGS)
    return -float(local_correlation(image[None], (near * in_view)[None], _SURROUNDINGS)(warped[None]))


def _shares(atlas: WarpedAtlas, grid: Grid) -> tuple[Tensor, Tensor]:
    """The atlas's classes that reach this grid, and the (classes, *shape) share that each has of every voxel.

    Beyond its field of view it has a faint vote for the background.
    """
    points, label = atlas.label.map_grid(grid, atlas.pull), atlas.label.values[0]
    last = points.new_tensor(label.shape) - 1
    low, high = (ends.clamp(min=0).minimum(last) for ends in torch.aminmax(points.flatten(1), dim=1))
    part = box_of(label, low.floor().long(), high.ceil().long() + 1)
    classes = torch.cat([part.flatten().clamp(min=0), part.new_zeros(1)]).bincount().nonzero()[:, 0]
    column, in_view = (-1, *[1] * grid.dims), kernels.inside(points, label.shape)
    shares = kernels.sample(Source((part == classes.view(column)).float()), points - low.floor().view(column))
    shares *= in_view
    shares[0] += _OUT_OF_VIEW * ~in_view
    return classes, shares


def _with_guesses(votes: Tensor, atlases: Sequence[WarpedAtlas], grid: Grid) -> Tensor:
    """(classes, *shape) votes, with the commonest guess wherever there is one and nobody knows the class."""
    guesses, known = torch.zeros_like(votes), torch.zeros_like(votes[0], dtype=torch.bool)
    for atlas in atlases:
        points, shape = atlas.label.map_grid(grid, atlas.pull), np.array(atlas.label.grid.shape)
        margin = kernels.upload(_BEYOND * shape, points).view(-1, *[1] * grid.dims)
        near = kernels.inside(points + margin, ((1 + 2 * _BEYOND) * shape).tolist())
        classes = kernels.sample(Source(atlas.label.values, "nearest"), points).long()
        known |= near & (classes[0] >= 0)
        guesses.scatter_add_(0, (~classes).clamp(min=0), (near & (classes < 0)).float())
    count, commonest = guesses.max(0, keepdim=True)
    return torch.where(known | (count == 0), votes, guesses.zero_().scatter_(0, commonest, 1))


def _steps(grid: Grid) -> list[tuple[np.ndarray, float]]:
    """A voxel and its neighbours, each with the weight of its vote. Those across a thick slice have none."""
    steps = np.array(list(itertools.product((-1, 0, 1), repeat=grid.dims)))
    weights = _STEP_WEIGHT ** np.square(steps * grid.spacing / grid.spacing.min()).sum(1)
    return [(step, weight) for step, weight in zip(steps, weights.tolist(), strict=True) if weight > 0.1]


def _tiles(shape: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The start and stop of each of the even tiles that cover a shape."""
    cuts = (np.linspace(0, n, math.ceil(n / _TILE[len(shape)]) + 1).astype(int) for n in shape)
    for spans in itertools.product(*map(itertools.pairwise, cuts)):
        yield tuple(np.transpose(spans))


def box_of(values: Tensor, start: np.ndarray | Tensor, stop: np.ndarray | Tensor) -> Tensor:
    return values[(..., *map(slice, start.tolist(), stop.tolist(), strict=True))]  # type: ignore[index]


def vote(scan: RegistrationImage, atlases: Sequence[WarpedAtlas]) -> Votes:
    """The votes at each voxel of the scan.

    Each atlas votes with the voxel that lies there and with its neighbours, which mends small misregistrations.
    """
    grid = scan.grid
    own, framed = _standardised(scan.resample(grid)[0], grid), grid.window([-1] * grid.dims, np.add(grid.shape, 2))
    warped = (atlas.scan.resample(framed, atlas.pull)[0] for atlas in atlases)
    seen = [_standardised(images.sharpened(image[None])[0], framed) for image in warped]
    windows, steps = [_windows(grid, sigma, own) for sigma in (_PATCH, _SURROUNDINGS)], _steps(grid)
    lows, highs = zip(*(map(int, atlas.label.values.aminmax()) for atlas in atlases), strict=True)
    count = 1 + max(*highs, ~min(lows))
    result = Votes(own.new_zeros(2, *own.shape, dtype=torch.int32), own.new_zeros(2, *own.shape))
    result.shares[0] = 1
    for start, stop in _tiles(grid.shape):
        size, low, high = stop - start, np.maximum(start - _HALO, 0), np.minimum(stop + _HALO, grid.shape)
        tile = grid.window(start - 1, size + 2)
        if not any(atlas.label.resample(tile, atlas.pull, "nearest")[0].any() for atlas in atlases):
            continue
        patch, around = (
            [matrix[a:b, c:d] for matrix, a, b, c, d in zip(matrices, start, stop, low, high, strict=True)]
            for matrices in windows
        )
        votes = own.new_zeros(count, *size)
        for atlas, image in zip(atlases, seen, strict=True):
            classes, shares = _shares(atlas, tile)
            cast = own.new_zeros(len(classes), *size)
            for step, weight in steps:
                squares = (box_of(image, low + step + 1, high + step + 1) - box_of(own, low, high)).square_()
                distance = kernels.along_axes(squares, patch)
                distance.add_(kernels.along_axes(squares, around), alpha=_SURROUNDINGS_WEIGHT).add_(_NOISE)
                likeness = distance.log_().mul_(-_POWER).exp_()
                cast.addcmul_(likeness, box_of(shares, step + 1, step + 1 + size), value=weight)
            votes.index_add_(0, classes, cast)
        if min(lows) < 0:
            votes = _with_guesses(votes, atlases, grid.window(start, size))
        votes /= votes.sum(0)
        for rank in range(2):
            share, winner = votes.max(0, keepdim=True)
            box_of(result.classes[rank], start, stop).copy_(winner[0])
            box_of(result.shares[rank], start, stop).copy_(share[0])
            votes.scatter_(0, winner, 0)
    return result
