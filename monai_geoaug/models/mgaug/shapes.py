"""A shape is a momentum and the logarithm of a pose's linear part, as one vector. Here it becomes a map."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_geoaug import kernels
from monai_geoaug.geometry import ShapeSpace
from monai_geoaug.kernels import Padding, Source


def packed(momenta: Tensor, logs: np.ndarray) -> Tensor:
    """(batch, length) shapes from (batch, dims, *band) momenta and (batch, dims, dims) logarithms."""
    return torch.cat([momenta.flatten(1), kernels.upload(logs, momenta).flatten(1)], 1)


def unpacked[Array: (Tensor, np.ndarray)](space: ShapeSpace, shapes: Array) -> tuple[Array, Array]:
    """The momenta and logarithms of (..., length) shapes."""
    dims, lead = space.lattice.dims, shapes.shape[:-1]
    momenta, logs = shapes[..., : -dims * dims], shapes[..., -dims * dims :]
    return momenta.reshape(*lead, *space.momentum_shape), logs.reshape(*lead, dims, dims)


def displacement_scales(space: ShapeSpace) -> Tensor:
    """How far a unit of each entry moves the anatomy: the root mean square over the box, in units of its size."""
    gain = space.root_gain(torch.empty(0, dtype=torch.float32)).expand(space.momentum_shape)
    reach = np.tile(space.lattice.extent / space.size / np.sqrt(12), (space.lattice.dims, 1))
    return packed(gain[None], reach[None])[0]


def transformed(matrices: Tensor, points: Tensor) -> Tensor:
    """Apply (batch, dims, dims) linear or (batch, dims, dims + 1) affine maps to (batch, dims, *spatial) points."""
    dims = points.shape[1]
    # No matrix product, which TF32 would round to a few digits.
    columns = matrices[(..., *(None,) * dims)].unbind(2)
    result = columns[dims] if len(columns) > dims else points.new_zeros(())
    for axis in range(dims):
        result = torch.addcmul(result, columns[axis], points[:, axis, None])
    return result


def read(values: Tensor, points: Tensor, padding_mode: str = "border") -> Tensor:
    """Each of (batch, channels, *spatial) fields at its own (batch, dims, ...) voxel coordinates, differentiably."""
    if torch.are_deterministic_algorithms_enabled():  # That mode forbids grid_sample's backward on CUDA.
        if padding_mode == "zeros":
            values, points = functional.pad(values, (1, 1) * points.shape[1]), points + 1
        padding: Padding = "reflection" if padding_mode == "reflection" else "border"
        pairs = zip(values, points.nan_to_num(0, 0, 0), strict=True)
        return torch.stack([kernels.sample(Source(own, padding=padding), at) for own, at in pairs])
    sizes = kernels.upload(np.array(values.shape[2:]), points)
    # On a CPU, grid_sample's backward crashes the process at a NaN coordinate.
    unit = ((2 * points.movedim(1, -1) + 1) / sizes - 1).nan_to_num(0, 0, 0)
    return functional.grid_sample(values, unit.flip(-1), padding_mode=padding_mode, align_corners=False)


def cells_of(space: ShapeSpace, logs: Tensor, offsets: Tensor) -> Tensor:
    """The lattice coordinates that poses with these logarithms send to ``offsets`` mm from the anatomy's centre."""
    to_cells = kernels.upload(space.lattice.world_to_voxel[:-1, :-1], logs)
    middle = kernels.upload((np.array(space.lattice.shape) - 1) / 2, logs)
    linear = (to_cells[:, :, None] * torch.linalg.matrix_exp(-logs)[:, None]).sum(2)
    return transformed(torch.cat([linear, middle.expand(len(logs), -1)[..., None]], 2), offsets)
