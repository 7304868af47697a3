"""How unlike two images are. Each measure is set up on a batch of fixed images, and scores warped ones."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry.filters import gaussian_windows

type Similarity = Literal["lncc", "ssd", "mi"]
type Window = float | np.ndarray
"""A sigma in voxels, or one for each axis."""
type Loss = Callable[[Tensor], Tensor]
"""From (batch, *spatial) images to (batch,) values, lower for a better match."""

_FLAT = 1e-4  # The variance of noise: a window with much less than this has no say.
_NEARLY_FLAT, _CLEAR = 2 * _FLAT, 20 * _FLAT
_BINS = 32
_SQUARES_WEIGHT = 4.0  # Makes a step gain about as much as in the other measures, so that one regularity suits all.


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).flatten(1).sum(1) / weight.flatten(1).sum(1).clamp(min=1e-6)


def correlation(left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    """The weighted Pearson correlation of each of a batch of image pairs."""
    left, right, weight = left.flatten(1), right.flatten(1), weight.flatten(1)
    left, right = left - _mean(left, weight)[:, None], right - _mean(right, weight)[:, None]
    return _mean(left * right, weight) / (_mean(left**2, weight) * _mean(right**2, weight)).sqrt().clamp(min=1e-9)


def _in_windows(fixed: Tensor, weight: Tensor, window: Window) -> tuple[list[Tensor], Tensor, Tensor, Tensor, Tensor]:
    """The windows' matrices, then each window's inverse mass, mean, variance, and mass as far as it has structure.

    Windows overlap so much that one in every ``1.5 * window`` voxels along an axis is enough.
    """
    axes = zip(fixed.shape[1:], np.broadcast_to(window, fixed.ndim - 1).tolist(), strict=True)
    matrices = [gaussian_windows(n, min(max(round(n / (1.5 * sigma)), 1), n), sigma, fixed) for n, sigma in axes]
    mass, total, squares = kernels.along_axes(torch.stack([weight, weight * fixed, weight * fixed**2]), matrices)
    scale = 1 / mass.clamp(min=1e-3)
    mean = total * scale
    variance = (squares * scale - mean**2).clamp(min=0) + _FLAT
    return matrices, scale, mean, variance, mass * (1 - _FLAT / variance)


def missing_structure(fixed: Tensor, warped: Tensor, weight: Tensor, window: Window) -> Tensor:
    """For each of a batch, the share of the warped image's clear structure that lies where the fixed one is flat."""
    (*_, own, _), (*_, expected, say) = (_in_windows(image, weight, window) for image in (fixed, warped))
    return _mean(own < _NEARLY_FLAT, say * (expected > _CLEAR))


def local_correlation(fixed: Tensor, weight: Tensor, window: Window) -> Loss:
    """Negated correlation in Gaussian windows of ``window`` voxels, averaged where the fixed image has structure."""
    matrices, scale, mean, variance, say = _in_windows(fixed, weight, window)
    say = -say * variance.rsqrt() / say.sum(tuple(range(1, say.ndim)), keepdim=True).clamp(min=1e-6)

    def loss(warped: Tensor) -> Tensor:
        weighted = warped * weight
        first, second, mixed = (
            kernels.along_axes(product, matrices) * scale for product in (weighted, weighted * warped, weighted * fixed)
        )
        spread = (second - first**2).clamp(min=0) + _FLAT
        return ((mixed - first * mean) * spread.rsqrt() * say).flatten(1).sum(1)

    return loss


def squared_difference(fixed: Tensor, weight: Tensor, window: Window) -> Loss:
    """The mean squared difference, relative to the fixed image's variance."""
    variance = _mean(fixed**2, weight) - _mean(fixed, weight) ** 2 + _FLAT
    return lambda warped: _mean((warped - fixed) ** 2, weight) * (_SQUARES_WEIGHT / variance)


def mutual_information(fixed: Tensor, weight: Tensor, window: Window) -> Loss:
    """Negated mutual information, from a joint histogram that is smooth in the warped image's values."""
    rows = (fixed.flatten(1) * (_BINS - 1)).round().long().clamp(0, _BINS - 1) * _BINS
    shares = weight.flatten(1) / weight.flatten(1).sum(1, keepdim=True).clamp(min=1e-6)
    blur = [gaussian_windows(_BINS, _BINS, 0.7, fixed)] * 2

    def entropy(p: Tensor) -> Tensor:
        return -(p * (p + 1e-9).log()).flatten(1).sum(1)

    def loss(warped: Tensor) -> Tensor:
        place = warped.flatten(1) * (_BINS - 1)
        low = place.detach().floor().clamp(0, _BINS - 2)
        upper, bins = (place - low) * shares, rows + low.long()
        joint = (
            shares.new_zeros(len(fixed), _BINS**2).scatter_add(1, bins, shares - upper).scatter_add(1, bins + 1, upper)
        )
        joint = kernels.along_axes(joint.view(-1, _BINS, _BINS), blur).clamp(min=0)
        return entropy(joint) - entropy(joint.sum(1)) - entropy(joint.sum(2))

    return loss


MEASURES: frozendict[str, Callable[[Tensor, Tensor, Window], Loss]] = frozendict(
    lncc=local_correlation, ssd=squared_difference, mi=mutual_information
)
