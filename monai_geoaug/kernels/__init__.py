"""The few operations that all geometry is built from, and the one place that chooses how they run.

``plain`` is the reference and documents each one. ``cpu`` takes over for float32 coordinates on the CPU, unless a
gradient is wanted that it does not provide. Images on a device are warped by ``cuda``, which is Triton, or by
``lean`` where that cannot run; both take their maps from the host.
"""

# ruff: noqa: F401 (what has only a plain form is passed on as it is)
import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels import cpu, lean, plain, probe
from monai_geoaug.kernels.plain import along_axes, full_precision, indices, inside, smooth, transform, upload, velocity
from monai_geoaug.kernels.transfer import as_device, moved
from monai_geoaug.kernels.types import Accumulate, LatticeMap, Mode, Operators, Padding, Source


def _backend(coordinates: Tensor, *constants: Tensor) -> ModuleType:
    """``constants`` are the inputs for which the tuned kernel has no gradient."""
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in constants)
    return cpu if cpu.COMPILED and coordinates.is_cpu and coordinates.dtype == torch.float32 and not tracked else plain


def _device_backend(device: torch.device) -> ModuleType | None:
    """What warps images on this device by maps on the host. On the CPU, ``_backend`` chooses."""
    if device.type == "cpu":
        return None
    return (device.type == "cuda" and probe.triton_kernels(device)) or lean


def _warper(mappings: Sequence[LatticeMap], images: Sequence[Tensor]) -> ModuleType | None:
    """``_device_backend``, unless a gradient or more precision is wanted, or the maps are on a device already."""
    fields = [mapping.displacement for mapping in mappings]
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*fields, *images))
    usual = all(field.is_cpu and field.dtype == torch.float32 for field in fields)
    real = all(image.numel() and not image.is_complex() for image in images)
    return _device_backend(images[0].device) if usual and real and not tracked else None


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    return _backend(momentum).shoot(momentum, operators, steps)


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    return _backend(momentum).peak_speed(momentum.detach(), operators)


def shoot_onto(
    momentum: Tensor,
    operators: Operators,
    steps: Callable[[float], int],
    maps: Tensor | None,
    new_to_old: np.ndarray,
    shape: Sequence[int],
) -> Tensor | None:
    """A whole draw: the inverse map of one momentum, regridded, or None if that folds.

    ``steps`` gives the count for a peak speed. The map is followed by ``maps[0]``, and ``maps[1]`` is taken off.
    """
    if _backend(momentum, momentum) is cpu:
        return cpu.shoot_onto(momentum, operators, steps, maps, new_to_old, shape)
    field = shoot(momentum[None], operators, steps(peak_speed(momentum[None], operators)))[1][0]
    field = regrid(field if maps is None else compose(maps[0].to(field), field) - maps[1].to(field), new_to_old, shape)
    return None if folds(field) else field


def along_short_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """``along_axes`` for the two or three axes of a lattice, which are too short for BLAS to be quick."""
    tuned = _backend(values, values, *matrices) is cpu
    return cpu.along_short_axes(values, matrices) if tuned else along_axes(values, matrices)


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


def map_grid(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    return _backend(mapping.displacement, mapping.displacement).map_grid(mapping, shape)


def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    """Resample (channels, *spatial) sources that share one grid and one device. ``mapping`` may be on the host."""
    if _warper([mapping], [source.values for source in sources]):
        batches = [source._replace(values=source.values[None]) for source in sources]
        return [values[0] for values in warp_batch([mapping], shape, batches, [False])]
    mapping = mapping._replace(displacement=moved(mapping.displacement, sources[0].values.device))
    backend = _backend(mapping.displacement, mapping.displacement, *(source.values for source in sources))
    return [
        sharpened(values, source.sharpen, source.padding) if source.sharpen else values
        for source, values in zip(sources, backend.warp(mapping, shape, sources), strict=True)
    ]


def warp_batch(
    mappings: Sequence[LatticeMap], shape: Sequence[int], sources: Sequence[Source], copied: Sequence[bool]
) -> list[Tensor]:
    """``warp`` for (batch, channels, *spatial) sources, with a map for each item. Their lattices may differ in shape.

    The batch axis may have stride zero, as for the patches of one scan. An item that is ``copied`` has a map that only
    shifts by whole voxels: it is read as ``"nearest"`` in every source, and is not sharpened.
    """
    if any(len(source.values) != len(mappings) for source in sources):
        raise ValueError(f"There are {len(mappings)} maps for batches of {[len(own.values) for own in sources]}.")
    directions = {mapping.inverted for mapping, copy in zip(mappings, copied, strict=True) if not copy}
    if len(directions) < 2 and (backend := _warper(mappings, [source.values for source in sources])):
        return backend.warp_batch(mappings, shape, sources, copied)
    items = []
    for n, (mapping, copy) in enumerate(zip(mappings, copied, strict=True)):
        own = [
            Source(source.values[n], "nearest", source.padding) if copy else source._replace(values=source.values[n])
            for source in sources
        ]
        items.append(warp(mapping, shape, own))
    return [torch.stack(parts) if len(parts) > 1 else parts[0][None] for parts in zip(*items, strict=True)]


def accumulator(mapping: LatticeMap, shape: Sequence[int], device: torch.device) -> Accumulate:
    """What adds warped images on this device to sums of this shape, as ``plain.accumulate`` describes."""
    if backend := _warper([mapping], [torch.empty(1, device=device)]):
        return backend.accumulator(mapping, shape, device)
    return functools.partial(plain.accumulate, sample, map_grid(mapping, shape).to(device))


def sharpened(values: Tensor, amount: float, padding: Padding = "border") -> Tensor:
    """``plain.sharpened``, by the tuned kernel where that serves."""
    return plain.sharpened(lambda floats, by: _backend(floats, floats).sharpen(floats, by), values, amount, padding)


def folds(displacement: Tensor) -> Tensor:
    return _backend(displacement).folds(displacement)
