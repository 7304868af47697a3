"""Take images apart for resampling, and put results back together with their metadata."""

import numbers
from collections.abc import Sequence
from typing import Any, cast, get_args

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry.grid import Grid, flat_axis
from monai_geoaug.kernels import Mode, Padding, Source

Image = Tensor | np.ndarray

# At a random offset, linear interpolation adds 1/12 of the Laplacian. The finest detail loses more than that.
INTERPOLATION_BLUR = 0.12
_MODE_ALIASES = {"linear": "bilinear", "trilinear": "bilinear", "nearest-exact": "nearest"}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_PADDINGS: dict[str, Padding] = {"border": "border", "reflection": "reflection", "zeros": 0.0}


def as_mode(mode: Any) -> Mode:
    name = _MODE_ALIASES.get(str(mode), str(mode))
    if name not in get_args(Mode):
        raise ValueError(f"mode must be 'bilinear', 'nearest' or 'label', not {mode!r}.")
    return cast(Mode, name)


def as_padding(padding: Any) -> Padding:
    if isinstance(padding, numbers.Real):
        return float(padding)
    if str(padding) not in _PADDINGS:
        raise ValueError(f"padding_mode must be 'border', 'reflection', 'zeros' or a fill value, not {padding!r}.")
    return _PADDINGS[str(padding)]


def voxels(image: Image) -> Tensor:
    """The image's values as a plain tensor, shared with it where torch can."""
    if isinstance(image, MetaTensor):
        return image.as_tensor()
    if isinstance(image, Tensor):
        return image
    if not isinstance(image, np.ndarray):
        raise TypeError(f"Expected an image as a tensor or array, not {type(image).__name__}. Load it first.")
    return torch.from_numpy(np.require(image, image.dtype.newbyteorder("="), ["C", "W"]))


def file_name(image: Any, otherwise: str = "") -> str:
    """The path that an image was loaded from, if its metadata has one."""
    return str(getattr(image, "meta", {}).get("filename_or_obj") or otherwise)


def picked(values: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """Each channel's values at some voxels, in a dtype that torch can compare."""
    signed, at = _SIGNED.get(values.dtype), cast(Any, (slice(None), *indices))
    return values[at] if signed is None else values.view(signed)[at].view(values.dtype).long()


def source_of(image: Image, mode: Mode, padding: Padding, sharpen: float = 0.0) -> Source:
    values = voxels(image)
    if isinstance(padding, float) and not values.is_floating_point():
        low, high = (
            (0, 1) if values.dtype == torch.bool else (torch.iinfo(values.dtype).min, torch.iinfo(values.dtype).max)
        )
        if not (low <= padding <= high and padding.is_integer()):
            raise ValueError(f"The fill value {padding:g} does not fit {values.dtype}. Convert the image first.")
    return Source(values, mode, padding, sharpen if mode == "bilinear" else 0.0)


def sharpened(values: Tensor, amount: float = INTERPOLATION_BLUR, *, padding: Padding = "border") -> Tensor:
    """(channels, *spatial) intensities with the detail that linear interpolation takes away, in their own dtype."""
    return kernels.sharpened(values, amount, padding)


def with_metadata(
    values: Tensor, like: MetaTensor, regrid: np.ndarray | None = None, *, pending: bool = False
) -> MetaTensor:
    """``values`` with a copy of the metadata and history of ``like``.

    ``regrid`` sends the voxel indices of ``values`` to those of ``like``, where their grids differ. Lazy operations
    are copied only if ``pending``.
    """
    # MetaTensor's own constructor and copy take longer than warping a small scan.
    result = values.as_subclass(MetaTensor)
    result.__dict__.update(like.__dict__)
    result.meta = meta = dict(like.meta)
    if isinstance(meta.get("affine"), Tensor):
        meta["affine"] = meta["affine"].clone()  # Some of MONAI's transforms change it in place.
    result.applied_operations = list(like.applied_operations)
    result.clear_pending_operations()
    for operation in like.pending_operations if pending else ():
        result.push_pending_operation(operation)
    if regrid is not None:
        affine = meta["affine"] if "affine" in meta else like.affine  # noqa: SIM401 (the default is slow)
        axes = [axis for axis, size in enumerate(values.shape[1:]) if size > 1]
        axes = [*(axes if len(axes) == len(regrid) - 1 else range(len(regrid) - 1)), -1]
        embedded = np.eye(len(affine))
        embedded[np.array(axes)[:, None], axes] = regrid
        meta["affine"] = torch.from_numpy(torch.as_tensor(affine).numpy(force=True) @ embedded)
    return result


def shaped_like(values: Tensor, image: Image) -> Tensor:
    """Give a 2D result back the axis of length one that ``image`` has, if it is a volume of one slice."""
    if values.ndim == image.ndim:
        return values
    return values.unsqueeze(flat_axis(image.shape))


def in_dims(values: Tensor, grid: Grid) -> Tensor:
    """``values`` with as many spatial axes as ``grid``, which may be a flattened volume of one slice."""
    return values if values.ndim == grid.dims + 1 else values.reshape(len(values), *grid.shape)


def normal_axis(image: Image, grid: Grid) -> int | None:
    """For a volume of one slice that lies on a 2D grid, the world axis across it."""
    if image.ndim == grid.dims + 1:
        return None
    columns = np.delete(Grid.of(image).voxel_to_world[:3, :3], flat_axis(image.shape[1:]), 1)
    return int(np.abs(np.cross(*columns.T)).argmax())
