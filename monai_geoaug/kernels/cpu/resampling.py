"""Read a displacement field at a lattice of points, to compose maps or to move one to another lattice.

The field's components are first laid side by side, four to a point, so that one read takes both ends of a cell's edge.
"""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.lanes import LANES, halves, load, load_eight, load_one, store, unzip
from monai_geoaug.kernels.cpu.maps import cell

_ZERO = np.float32(0)


@helper
def _side_by_side(field: np.ndarray) -> np.ndarray:
    dims, count = len(field), field.size // len(field)
    packed = np.empty(4 * count + 4, np.float32)
    for n in range(count):
        store(packed, 4 * n, load_one(field, n) if dims == 3 else _ZERO)
        store(packed, 4 * n + 1, load_one(field, (dims - 2) * count + n))
        store(packed, 4 * n + 2, load_one(field, (dims - 1) * count + n))
        store(packed, 4 * n + 3, _ZERO)
    for n in range(4):
        store(packed, 4 * count + n, _ZERO)
    return packed


@helper
def _interpolate(packed: np.ndarray, shape: tuple, cells: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    """From each point's cell and its (3, n) place in it, into the (n, 4) ``out``."""
    pitch, down, deep = shares.shape[1], 4 * shape[2] * (shape[1] > 1), 4 * shape[1] * shape[2]
    for n in range(len(cells)):
        at, y = 4 * np.int64(cells[n]), load_one(shares, pitch + n)
        edge = load_eight(packed, at)
        edge += y * (load_eight(packed, at + down) - edge)
        if shape[0] > 1:
            far = load_eight(packed, at + deep)
            far += y * (load_eight(packed, at + deep + down) - far)
            edge += load_one(shares, n) * (far - edge)
        low, high = halves(edge)
        store(out, 4 * n, low + load_one(shares, 2 * pitch + n) * (high - low))


@helper
def _inverse(a: np.ndarray) -> np.ndarray:
    """Of an affine's linear part."""
    back = np.empty((3, 3), np.float32)
    for i in range(3):
        for j in range(3):
            p, q, r, s = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
            back[j, i] = a[p, r] * a[q, s] - a[p, s] * a[q, r]
    determinant = a[0, 0] * back[0, 0] + a[0, 1] * back[1, 0] + a[0, 2] * back[2, 0]
    for i in range(3):
        for j in range(3):
            back[i, j] /= determinant
    return back


@kernel
def resample(field: np.ndarray, affine: np.ndarray, shifts: np.ndarray, out: np.ndarray) -> None:
    """``out(p) = linear⁻¹ field(affine(p) + shifts(p)) + shifts(p)``, for (dims, *three axes) fields and a 4x4 affine.

    ``shifts`` may be empty, for none.
    """
    (dims, depth, height, width), shape, shifted = out.shape, field.shape[1:], shifts.size > 0
    packed, back, count = _side_by_side(field), _inverse(affine), height * width
    pitch = -(-count // LANES) * LANES
    cells, shares, read = np.empty(count, np.int32), np.empty((3, pitch), np.float32), np.zeros(4 * pitch, np.float32)
    in_plane = np.empty((3, count), np.float32)
    for axis in range(3):
        for j in range(height):
            for k in range(width):
                place = affine[axis, 1] * j + affine[axis, 2] * k + affine[axis, 3]
                store(in_plane, axis * count + j * width + k, np.float32(place))
    for i in range(depth):
        for n in range(count):
            cells[n] = 0
        for axis in range(3 - dims, 3):
            offset, at, size = np.float32(affine[axis, 0] * i), ((axis + dims - 3) * depth + i) * count, shape[axis]
            for n in range(count):
                place = in_plane[axis, n] + offset + (load_one(shifts, at + n) if shifted else _ZERO)
                low, shares[axis, n], _ = cell(place, size)
                cells[n] = cells[n] * size + low
        _interpolate(packed, shape, cells, shares, read)
        for n in range(0, count, LANES):
            a, b = unzip(load(read, 4 * n), load(read, 4 * n + LANES))
            c, d = unzip(load(read, 4 * n + 2 * LANES), load(read, 4 * n + 3 * LANES))
            (x, z), (y, _) = unzip(a, c), unzip(b, d)
            for axis in range(3):
                store(shares, axis * pitch + n, back[axis, 0] * x + back[axis, 1] * y + back[axis, 2] * z)
        for axis in range(3 - dims, 3):
            at = ((axis + dims - 3) * depth + i) * count
            for n in range(count):
                store(out, at + n, shares[axis, n] + (load_one(shifts, at + n) if shifted else _ZERO))
