"""Copy one voxel for each point: the nearest, or the one that ``plain._label`` chooses. It works as ``gather`` does."""

import numpy as np

from monai_geoaug.kernels.cpu import gather, runs
from monai_geoaug.kernels.cpu.gather import lerp
from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.runs import BLOCK, ROW
from monai_geoaug.kernels.plain import LABEL_REACH

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@helper
def _sides(fractions: np.ndarray, n: int) -> tuple:
    """On which side of its cell, along each axis, lie a point's nearest voxel, and the rival one step from that."""
    x, y, z = fractions[n], fractions[ROW + n], fractions[2 * ROW + n]
    own = x >= _HALF, y >= _HALF, z >= _HALF
    x, y, z = _ONE - x if own[0] else x, _ONE - y if own[1] else y, _ONE - z if own[2] else z
    longest = x if x > y else y
    longest = longest if longest > z else z
    return own, (own[0] ^ (x + x > longest), own[1] ^ (y + y > longest), own[2] ^ (z + z > longest))


@helper
def _offset(sides: tuple, steps: tuple) -> np.uint64:
    stay = np.uint64(0)
    return (steps[0] if sides[0] else stay) + (steps[1] if sides[1] else stay) + (steps[2] if sides[2] else stay)


@helper
def _corner(c: tuple, sides: tuple) -> int:
    c0, c1, c2, c3, c4, c5, c6, c7 = c
    x, y, z = sides
    c0, c1, c2, c3 = c4 if x else c0, c5 if x else c1, c6 if x else c2, c7 if x else c3
    c0, c1 = c2 if y else c0, c3 if y else c1
    return c1 if z else c0


@helper
def _collect(
    image: np.ndarray, steps: tuple, cells: np.ndarray, starts: np.ndarray, by_runs: bool, out: np.ndarray
) -> None:
    """Copy the corners of each cell into eight rows of ``out``, or a plane's into four. What follows is vectorised."""
    for n in range(0 if by_runs else len(cells)):
        gather.look_ahead(image, steps, cells[n])
        c = gather.corners_at(image, cells[n], steps)
        out[n], out[ROW + n], out[2 * ROW + n], out[3 * ROW + n] = c[:4]
        if steps[0]:
            out[4 * ROW + n], out[5 * ROW + n], out[6 * ROW + n], out[7 * ROW + n] = c[4:]
    for group in range(BLOCK // 64 if by_runs else 0):
        bits = runs.as_bits(starts, group)
        while bits:
            to, bits = runs.next_bit(bits, group)
            if steps[0]:
                gather.look_ahead(image, steps, cells[to])
                runs.copy(image, cells[to], steps, out, to)
            else:
                runs.copy(image, cells[to], steps[1:], out, to)


@helper
def _eight(corners: np.ndarray, far: np.ndarray, n: int) -> tuple:
    near = corners[n], corners[ROW + n], corners[2 * ROW + n], corners[3 * ROW + n]
    return near + (far[n], far[ROW + n], far[2 * ROW + n], far[3 * ROW + n])  # noqa: RUF005


@helper
def _compare(corners: np.ndarray, far: np.ndarray, fractions: np.ndarray, unlike: np.ndarray, out: np.ndarray) -> bool:
    """Copy one channel of the nearest voxels, and set a bit of ``unlike`` for each corner that is not as the rival.

    Returns whether any cell holds two values. Most do not, and then there is nothing to choose.
    """
    mixed = False
    for n in range(len(out)):
        c0, c1, c2, c3, c4, c5, c6, c7 = _eight(corners, far, n)
        out[n] = c0
        mixed |= (c0 ^ c1) | (c0 ^ c2) | (c0 ^ c3) | (c0 ^ c4) | (c0 ^ c5) | (c0 ^ c6) | (c0 ^ c7) != 0
    for n in range(len(out) if mixed else 0):
        c, (own_sides, rival_sides) = _eight(corners, far, n), _sides(fractions, n)
        out[n], rival = _corner(c, own_sides), _corner(c, rival_sides)
        near = (c[0] != rival) | (c[1] != rival) << 1 | (c[2] != rival) << 2 | (c[3] != rival) << 3
        unlike[n] |= near | (c[4] != rival) << 4 | (c[5] != rival) << 5 | (c[6] != rival) << 6 | (c[7] != rival) << 7
    return mixed


@helper
def _edge(unlike: int, bit: int, fraction: float) -> float:
    return lerp(_ZERO if unlike & bit else _ONE, _ZERO if unlike & bit + bit else _ONE, fraction)


@helper
def _outvoted(unlike: int, fractions: np.ndarray, n: int) -> bool:
    """Whether the rival is of another class than the nearest voxel, and has more than half of the weight."""
    x, y, z = fractions[n], fractions[ROW + n], fractions[2 * ROW + n]
    near, far = lerp(_edge(unlike, 1, z), _edge(unlike, 4, z), y), lerp(_edge(unlike, 16, z), _edge(unlike, 64, z), y)
    own = (16 if x >= _HALF else 1) * (4 if y >= _HALF else 1) * (2 if z >= _HALF else 1)
    return (lerp(near, far, x) > _HALF) & (unlike & own != 0)


@helper
def _axis(points: np.ndarray, n: int, layout: np.ndarray, padding: int, axis: int, sides: tuple) -> tuple:
    """The step along one axis in the image's memory, and how many of them there is room for behind and ahead."""
    size, step = layout[0, axis + 1], np.int64(sides[1][axis]) - np.int64(sides[0][axis])
    x = gather.within(points[max(axis - 3 + len(points), 0), n], np.float32(size), padding)
    index = np.int64(x) + np.int64(x - np.floor(x) >= _HALF)
    behind = index if step > 0 else size - 1 - index
    return step * layout[1, axis + 1], behind, size - 1 - behind


@helper
def _thick(image: np.ndarray, layout: np.ndarray, own: int, rival: int, i: tuple, j: tuple, k: tuple) -> bool:
    thick = True
    for far in range(1, LABEL_REACH + 1):
        behind = own - i[0] * min(far, i[1]) - j[0] * min(far, j[1]) - k[0] * min(far, k[1])
        ahead = own + i[0] * min(far, i[2]) + j[0] * min(far, j[2]) + k[0] * min(far, k[2])
        for channel in range(layout[0, 0]):
            first = channel * layout[1, 0]
            thick &= image[np.uint64(first + behind)] == image[np.uint64(first + own)]
            thick &= image[np.uint64(first + ahead)] == image[np.uint64(first + rival)]
    return thick


@kernel
def nearest(
    image: np.ndarray, layout: np.ndarray, points: np.ndarray, padding: int, fill: np.ndarray, out: np.ndarray, to: int
) -> None:
    """As ``gather.blend``, but copy the nearest voxel. Any dtype comes viewed as integers."""
    (cells, _, fractions), steps = gather.scratch(), gather.steps_of(layout)
    for at in range(0, points.shape[1], BLOCK):
        count = min(BLOCK, points.shape[1] - at)
        gather.place(points, at, layout, padding, cells[:count], fractions)
        for n in range(count):
            cells[n] += _offset(_sides(fractions, n)[0], steps)
        for channel in range(layout[0, 0]):
            values, part = image[channel * layout[1, 0] :], out[channel, to + at : to + at + count]
            for n in range(count):
                gather.look_ahead(values, steps, cells[n])
                part[n] = values[cells[n]]
            if padding == gather.FILL:
                gather.pad(points, at, layout, fill[0], part)


@kernel
def label(
    image: np.ndarray, layout: np.ndarray, points: np.ndarray, padding: int, fill: np.ndarray, out: np.ndarray, to: int
) -> None:
    """As ``nearest``, but for the few voxels that are outvoted between two thick structures."""
    (cells, starts, fractions), steps = gather.scratch(), gather.steps_of(layout)
    corners, unlike, losers = np.empty(8 * ROW, image.dtype), np.zeros(BLOCK, np.uint32), np.empty_like(starts)
    lost, far = losers.view(np.uint8), corners[4 * ROW if steps[0] else 0 :]
    for at in range(0, points.shape[1], BLOCK):
        count, start, mixed = min(BLOCK, points.shape[1] - at), to + at, False
        gather.place(points, at, layout, padding, cells[:count], fractions)
        by_runs = runs.find(cells[:count], layout, len(image), starts)
        for channel in range(layout[0, 0]):
            _collect(image[channel * layout[1, 0] :], steps, cells[:count], starts, by_runs, corners)
            mixed |= _compare(corners, far, fractions, unlike, out[channel, start : start + count])
        for n in range(BLOCK if mixed else 0):
            lost[n], unlike[n] = _outvoted(unlike[n], fractions, n), 0
        for group in range(BLOCK // 64 if mixed else 0):
            bits = runs.as_bits(losers, group)
            while bits:
                n, bits = runs.next_bit(bits, group)
                sides = _sides(fractions, np.int64(n))
                own, rival = cells[n] + _offset(sides[0], steps), cells[n] + _offset(sides[1], steps)
                i = _axis(points, at + np.int64(n), layout, padding, 0, sides)
                j = _axis(points, at + np.int64(n), layout, padding, 1, sides)
                k = _axis(points, at + np.int64(n), layout, padding, 2, sides)
                source = rival if _thick(image, layout, np.int64(own), np.int64(rival), i, j, k) else own
                for channel in range(layout[0, 0]):
                    out[channel, np.uint64(start) + n] = image[np.uint64(channel * layout[1, 0]) + source]
        for channel in range(layout[0, 0] if padding == gather.FILL else 0):
            gather.pad(points, at, layout, fill[0], out[channel, start : start + count])
