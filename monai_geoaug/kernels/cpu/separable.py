"""``plain.along_axes`` for a lattice, over the kernel in ``products``."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.kernels.cpu import products
from monai_geoaug.kernels.cpu.arrays import flat
from monai_geoaug.kernels.cpu.lanes import LANES, aligned


def packed(matrices: Sequence[Tensor]) -> np.ndarray:
    """Two or three matrices as ``products.along_axes`` reads them."""
    arrays = [matrix.numpy() for matrix in matrices]
    rows = np.zeros((3, max(array.size for array in arrays) + LANES), np.float32)
    rows[0, 0] = 1
    for row, array in zip(rows[-len(arrays) :], [*arrays[:-1], arrays[-1].T], strict=True):
        row[: array.size] = array.ravel()
    return rows


def along_short_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    new, old = zip(*(matrix.shape for matrix in matrices), strict=True)
    lead, table = values.shape[: -len(matrices)], packed(matrices)
    volumes = flat(values, 0).reshape(-1, math.prod(old))
    work = aligned(len(volumes) + 2, (math.prod(map(max, old, new, strict=True)) // LANES + 2) * LANES)
    work[:-2, : volumes.shape[1]] = volumes
    for row in range(len(volumes)):
        products.along_axes(work, row, row, table, (1, *old)[-3:], (1, *new)[-3:])
    return torch.from_numpy(work[:-2, : math.prod(new)].reshape(*lead, *new))
