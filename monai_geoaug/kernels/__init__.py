"""The few operations that all geometry is built from, and the one place that chooses how they run.

``plain`` is the reference and documents each one. ``cpu`` takes over for float32 coordinates on the CPU, unless a
gradient is wanted that it does not provide.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from monai_geoaug.kernels import cpu, plain
from monai_geoaug.kernels.plain import along_axes, indices, inside, transform, upload
from monai_geoaug.kernels.types import LatticeMap, Mode, Padding, Source

__all__ = [
    "LatticeMap",
    "Mode",
    "Padding",
    "Source",
    "along_axes",
    "folds",
    "indices",
    "inside",
    "locate",
    "map_points",
    "rates",
    "sample",
    "slopes",
    "transform",
    "upload",
    "warp",
]


def _backend(coordinates: Tensor, *constants: Tensor) -> ModuleType:
    """``constants`` are the inputs for which the tuned kernel has no gradient."""
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in constants)
    return cpu if coordinates.is_cpu and coordinates.dtype == torch.float32 and not tracked else plain


def rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    return _backend(state).rates(state, velocity, stencil)


def sample(source: Source, points: Tensor) -> Tensor:
    return _backend(points, source.values).sample(source, points)


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    return _backend(points, values, points).slopes(values, points)


def map_points(mapping: LatticeMap, points: Tensor) -> Tensor:
    return _backend(mapping.displacement, mapping.displacement, points).map_points(mapping, points)


def locate(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    return _backend(mapping.displacement, mapping.displacement).locate(mapping, shape)


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    backend = _backend(mapping.displacement, mapping.displacement, *(source.values for source in sources))
    return backend.warp(mapping, shape, sources)


def folds(displacement: Tensor) -> Tensor:
    return _backend(displacement).folds(displacement.detach())
