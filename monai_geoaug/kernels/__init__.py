"""The few operations that all geometry is built from, and the one place that chooses how they run.

``plain`` is the reference and documents each one. ``cpu`` takes over for float32 coordinates on the CPU, unless a
gradient is wanted that it does not provide. ``cuda`` is used only when asked for.
"""

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import cpu, cuda, plain
from monai_geoaug.kernels.plain import along_axes, full_precision, indices, inside, smooth, transform, upload, velocity
from monai_geoaug.kernels.types import LatticeMap, Mode, Operators, Padding, Source

__all__ = [
    "LatticeMap",
    "Mode",
    "Operators",
    "Padding",
    "Source",
    "along_axes",
    "compose",
    "folds",
    "full_precision",
    "indices",
    "inside",
    "locate",
    "map_points",
    "peak_speed",
    "regrid",
    "sample",
    "sharpen",
    "shoot",
    "slopes",
    "smooth",
    "transform",
    "upload",
    "velocity",
    "warp",
]


def _backend(coordinates: Tensor, *constants: Tensor) -> ModuleType:
    """``constants`` are the inputs for which the tuned kernel has no gradient."""
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in constants)
    return cpu if coordinates.is_cpu and coordinates.dtype == torch.float32 and not tracked else plain


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    if momentum.is_cuda and not momentum.requires_grad and cuda.wanted("graphs"):
        return cuda.shoot(momentum, operators, steps)
    return _backend(momentum).shoot(momentum, operators, steps)


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    return _backend(momentum).peak_speed(momentum.detach(), operators)


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    return _backend(inner, outer, inner).compose(outer, inner)


def regrid(displacement: Tensor, new_to_old: np.ndarray, shape: Sequence[int]) -> Tensor:
    return _backend(displacement, displacement).regrid(displacement, new_to_old, shape)


def sample(source: Source, points: Tensor) -> Tensor:
    return _backend(points, source.values).sample(source, points)


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    return _backend(points, values, points).slopes(values, points)


def map_points(mapping: LatticeMap, points: Tensor) -> Tensor:
    return _backend(mapping.displacement, mapping.displacement, points).map_points(mapping, points)


def locate(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    return _backend(mapping.displacement, mapping.displacement).locate(mapping, shape)


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    if mapping.displacement.is_cuda and not mapping.inverted and cuda.wanted("compile"):
        return cuda.warp(mapping, shape, sources)
    backend = _backend(mapping.displacement, mapping.displacement, *(source.values for source in sources))
    return backend.warp(mapping, shape, sources)


def folds(displacement: Tensor) -> Tensor:
    return _backend(displacement).folds(displacement)


def sharpen(values: Tensor, amount: float) -> Tensor:
    return _backend(values, values).sharpen(values, amount)
