"""Products of small matrices, for which a call into BLAS takes longer than the arithmetic.

Every array is read, and every result is written, up to one vector past its end.
"""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel
from monai_geoaug.kernels.cpu.lanes import LANES, load, load_one, store, zeros


@helper
def _tile(
    out: np.ndarray, left: np.ndarray, right: np.ndarray, starts: tuple, rows: tuple, sizes: tuple, wide: bool
) -> None:
    """Four rows of a product by one vector, or by two if ``wide``, summed in registers."""
    (to, first, second), (i, j, k, m), (depth, width) = starts, rows, sizes
    a = b = c = d = e = f = g = h = zeros()
    for n in range(depth):
        p, q = load_one(left, first + i * depth + n), load_one(left, first + j * depth + n)
        r, s = load_one(left, first + k * depth + n), load_one(left, first + m * depth + n)
        row = load(right, second + n * width)
        a, b, c, d = a + p * row, b + q * row, c + r * row, d + s * row
        if wide:
            row = load(right, second + n * width + LANES)
            e, f, g, h = e + p * row, f + q * row, g + r * row, h + s * row
    if wide:
        store(out, to + i * width + LANES, e)
        store(out, to + j * width + LANES, f)
        store(out, to + k * width + LANES, g)
        store(out, to + m * width + LANES, h)
    store(out, to + i * width, a)
    store(out, to + j * width, b)
    store(out, to + k * width, c)
    store(out, to + m * width, d)


@helper
def _multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, starts: tuple, sizes: tuple) -> None:
    """``out = left @ right``, each from a flat index on. A row's last vector spills into the next, so it goes first."""
    (to, first, second), (height, depth, width) = starts, sizes
    for top in range(0, height, 4):
        rows = top, min(top + 1, height - 1), min(top + 2, height - 1), min(top + 3, height - 1)
        for column in range((width - 1) // (2 * LANES) * 2 * LANES, -1, -2 * LANES):
            if column + LANES < width:
                _tile(out, left, right, (to + column, first, second + column), rows, (depth, width), np.True_)
            else:
                _tile(out, left, right, (to + column, first, second + column), rows, (depth, width), np.False_)


@kernel
def along_axes(work: np.ndarray, to: int, source: int, matrices: np.ndarray, old: tuple, new: tuple) -> None:
    """As ``plain.along_axes``, from one row of ``work`` to another. Its last two rows are scratch space.

    ``matrices`` has one a row, with the last transposed. The first axis, whose products are widest, is done while the
    volume is large.
    """
    pitch, growing, flat = work.shape[1], new[2] > old[2], old[0] * new[0] == 1 and matrices[0, 0] == 1
    passes, at = 2 if flat else 3, source * pitch
    small, large = (old, new) if growing else (new, old)
    for turn in range(passes):
        axis = 2 - turn if growing else turn + 3 - passes
        goal = (to if turn == passes - 1 else len(work) - 1 - turn) * pitch
        if axis == 2:
            _multiply(work, work, matrices, (goal, at, 2 * matrices.shape[1]), (small[0] * small[1], old[2], new[2]))
        else:
            width = large[2] if axis else large[1] * large[2]
            for n in range(small[0] if axis else 1):
                starts = goal + n * new[axis] * width, axis * matrices.shape[1], at + n * old[axis] * width
                _multiply(work, matrices, work, starts, (new[axis], old[axis], width))
        at = goal
