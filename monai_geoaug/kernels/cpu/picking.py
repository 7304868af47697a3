"""Copy one voxel for each point: the nearest, or the one that ``plain._label`` chooses. Images are as in ``gather``.

A label is read as by ``"nearest"`` first. Three voxels show whether a point is contested, and only those few go on.
"""

import numpy as np

from monai_geoaug.kernels.cpu.gather import BLOCK, FILL, lerp, pad, prefetch, within
from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.plain import LABEL_REACH

_ROW = BLOCK + 16  # Rows a power of two apart would compete for the same cache sets.
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@helper
def _nearest(points: np.ndarray, at: int, layout: np.ndarray, padding: int, own: np.ndarray, place: np.ndarray) -> None:
    """Where the nearest voxels lie in the image. ``place`` gets three rows of indices, and three of offsets."""
    for n in range(len(own)):
        own[n] = 0
    for axis in range(3 - len(points), 3):
        row, index, offset = points[axis - 3 + len(points), at:], place[axis * _ROW :], place[(3 + axis) * _ROW :]
        size, stride = np.float32(layout[0, axis + 1]), np.uint32(layout[1, axis + 1])
        for n in range(len(own)):
            x = within(row[n], size, padding)
            low = np.floor(x)
            near = low + _ONE if x - low >= _HALF else low
            index[n], offset[n] = near, x - near
            own[n] += np.uint64(np.uint32(np.int32(near))) * np.uint64(stride)


@helper
def _step(place: np.ndarray, n: int, axis: int) -> np.float32:
    offset = place[(3 + axis) * _ROW + n]
    x, y, z, twice = abs(place[3 * _ROW + n]), abs(place[4 * _ROW + n]), abs(place[5 * _ROW + n]), abs(offset + offset)
    return np.copysign(_ONE, offset) if (twice > x) & (twice > y) & (twice > z) else _ZERO


@helper
def _along(place: np.ndarray, n: int, axes: tuple, axis: int, k: int) -> np.int32:
    (last, stride), index = axes[axis], place[axis * _ROW + n]
    reached = index + np.float32(k) * _step(place, n, axis)
    reached = reached if reached > _ZERO else _ZERO
    return np.int32((reached if reached < last else last) - index) * stride


@helper
def _line(place: np.ndarray, n: int, axes: tuple, k: int) -> np.int32:
    """The way from the nearest voxel to the one that is ``k`` steps from it."""
    return _along(place, n, axes, 0, k) + _along(place, n, axes, 1, k) + _along(place, n, axes, 2, k)


@helper
def _axis(layout: np.ndarray, axis: int) -> tuple:
    return np.float32(layout[0, axis + 1] - 1), np.int32(layout[1, axis + 1])


@helper
def _across(place: np.ndarray, n: int, axes: tuple, axis: int) -> np.uint64:
    """From the nearest voxel to the other side of the point's cell. A way back is a sum that wraps around."""
    offset, stride = place[(3 + axis) * _ROW + n], np.int64(axes[axis][1])
    return np.uint64(stride * (np.int64(offset > _ZERO) - np.int64(offset < _ZERO)))


@helper
def _edge(same: int, corner: int, fraction: np.float32) -> np.float32:
    return lerp(np.float32(same >> corner & 1), np.float32(same >> corner + 1 & 1), fraction)


@helper
def _outvoted(image: np.ndarray, layout: np.ndarray, axes: tuple, place: np.ndarray, n: int, pair: tuple) -> bool:
    """Whether the rival, the second of the ``pair`` of voxels, holds more than half of the weight."""
    i, j, k = _across(place, n, axes, 0), _across(place, n, axes, 1), _across(place, n, axes, 2)
    same = 0xFF
    for channel in range(layout[0, 0]):
        first = np.uint64(channel * layout[1, 0])
        at, rival = first + pair[0], image[first + pair[1]]
        near = (image[at + k] == rival) << 1 | (image[at + j] == rival) << 2 | (image[at + j + k] == rival) << 3
        far = (image[at + i + k] == rival) << 1 | (image[at + i + j] == rival) << 2
        same &= near | ((image[at + i] == rival) | far | (image[at + i + j + k] == rival) << 3) << 4
    x, y, z = abs(place[3 * _ROW + n]), abs(place[4 * _ROW + n]), abs(place[5 * _ROW + n])
    weight = lerp(lerp(_edge(same, 0, z), _edge(same, 2, z), y), lerp(_edge(same, 4, z), _edge(same, 6, z), y), x)
    return weight > _HALF


@helper
def _thick(image: np.ndarray, layout: np.ndarray, axes: tuple, place: np.ndarray, n: int, pair: tuple) -> bool:
    thick = True
    for k in range(2, LABEL_REACH + 1):
        behind, ahead = pair[0] + np.uint64(_line(place, n, axes, -k)), pair[0] + np.uint64(_line(place, n, axes, k))
        for channel in range(layout[0, 0]):
            first = np.uint64(channel * layout[1, 0])
            thick &= (image[first + behind] == image[first + pair[0]]) & (
                image[first + ahead] == image[first + pair[1]]
            )
    return thick


@kernel
def pick(
    image: np.ndarray,
    layout: np.ndarray,
    points: np.ndarray,
    padding: int,
    fill: np.ndarray,
    out: np.ndarray,
    to: int,
    vote: bool,
) -> None:
    """As ``gather.blend``, but as ``"nearest"``, or ``"label"`` if ``vote``. Any dtype comes viewed as integers."""
    place, voxels, ways = np.zeros(6 * _ROW, np.float32), np.empty(BLOCK, np.uint64), np.empty(2 * _ROW, np.int32)
    signs, contested = np.zeros(BLOCK, np.uint8), np.empty(BLOCK, np.uint16)
    axes, onward = (_axis(layout, 0), _axis(layout, 1), _axis(layout, 2)), np.uint64(3 * layout[1, 1])
    eights = signs.view(np.uint64)
    for at in range(0, points.shape[1], BLOCK):
        count, left, start = min(BLOCK, points.shape[1] - at), np.uint64(0), to + at
        _nearest(points, at, layout, padding, voxels[:count], place)
        for n in range(count if vote else 0):
            ways[n], ways[_ROW + n] = _line(place, n, axes, 1), _line(place, n, axes, -1)
        for channel in range(layout[0, 0]):
            values, part = image[channel * layout[1, 0] :], out[channel, start:]
            for n in range(0 if vote else count):
                prefetch(values, voxels[n] + onward)
                part[n] = values[voxels[n]]
            for n in range(count if vote else 0):
                voxel = voxels[n]
                prefetch(values, voxel + onward)
                own, ahead, behind = (
                    values[voxel],
                    values[voxel + np.uint64(ways[n])],
                    values[voxel + np.uint64(ways[_ROW + n])],
                )
                part[n] = own
                signs[n] |= (ahead != own) | (behind != own) << 1
        for group in range(BLOCK // 8 if vote else 0):
            if eights[group]:
                for n in range(8 * group, 8 * group + 8):
                    contested[left] = n
                    left += np.uint64(signs[np.uint64(n)] == 1)
                eights[group] = 0
        lost = np.uint64(0)
        for m in range(np.int64(left)):
            n = contested[lost] = contested[m]
            lost += np.uint64(_outvoted(image, layout, axes, place, n, (voxels[n], voxels[n] + np.uint64(ways[n]))))
        for n in contested[:lost]:
            pair = voxels[n], voxels[n] + np.uint64(ways[n])
            source = pair[1] if _thick(image, layout, axes, place, n, pair) else pair[0]
            for channel in range(layout[0, 0]):
                out[channel, start + n] = image[np.uint64(channel * layout[1, 0]) + source]
        for channel in range(layout[0, 0] if padding == FILL else 0):
            pad(points, at, layout, fill[0], out[channel, start : start + count])
