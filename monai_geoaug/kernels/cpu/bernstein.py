"""Prove that a lattice map does not fold."""

import numpy as np

from monai_geoaug.kernels.cpu.jit import helper, kernel


@helper
def _bound(edges: np.ndarray, rows: np.ndarray, shares: np.ndarray, sums: np.ndarray) -> float:
    """The least Bernstein coefficient of the determinant in a cell with these (axis, edge, component) edges."""
    sums[:] = 0
    for b in range(4):
        for c in range(4):
            x = edges[1, b, 1] * edges[2, c, 2] - edges[1, b, 2] * edges[2, c, 1]
            y = edges[1, b, 2] * edges[2, c, 0] - edges[1, b, 0] * edges[2, c, 2]
            z = edges[1, b, 0] * edges[2, c, 1] - edges[1, b, 1] * edges[2, c, 0]
            for a in range(4):
                term = 16 * a + 4 * b + c
                sums[rows[term]] += shares[term] * (edges[0, a, 0] * x + edges[0, a, 1] * y + edges[0, a, 2] * z)
    return sums.min()


@kernel
def folds(field: np.ndarray, rows: np.ndarray, shares: np.ndarray, least: float) -> bool:
    """As ``plain.folds``, for a (3, *lattice) field. Term ``t`` adds to coefficient ``rows[t]`` with ``shares[t]``.

    If each edge's own component exceeds its other two by ``g``, the determinant is at least ``g ** 3`` (Ostrowski).
    That clears most cells at a glance, and only the rest have their coefficients worked out.
    """
    _, depth, height, width = field.shape
    padded = np.empty((3, depth + 2, height + 2, width + 2), np.float32)
    for axis in range(3):
        for i in range(depth + 2):
            for j in range(height + 2):
                p, q = min(max(i - 1, 0), depth - 1), min(max(j - 1, 0), height - 1)
                for k in range(width):
                    padded[axis, i, j, k + 1] = field[axis, p, q, k]
                padded[axis, i, j, 0], padded[axis, i, j, width + 1] = (
                    field[axis, p, q, 0],
                    field[axis, p, q, width - 1],
                )
    flat = padded.reshape(3, -1)
    steps = ((height + 2) * (width + 2), width + 2, 1)
    across = ((steps[1], steps[2]), (steps[0], steps[2]), (steps[0], steps[1]))
    count = flat.shape[1] - steps[0] - steps[1] - steps[2]
    steep, doubtful = np.empty(flat.shape[1], np.uint8), np.zeros(count, np.uint8)
    slack = np.float32(least ** (1 / 3) - 1)
    for axis in range(3):
        own, left, right, step = flat[axis], flat[(axis + 1) % 3], flat[(axis + 2) % 3], steps[axis]
        own_next, left_next, right_next = own[step:], left[step:], right[step:]
        for n in range(len(own_next)):
            gap = own_next[n] - own[n] - abs(left_next[n] - left[n]) - abs(right_next[n] - right[n])
            steep[n] = not gap >= slack
        slow, fast = across[axis]
        second, third, fourth = steep[fast:], steep[slow:], steep[slow + fast :]
        for n in range(count):
            doubtful[n] |= steep[n] | second[n] | third[n] | fourth[n]
    edges, sums = np.empty((3, 4, 3), np.float32), np.empty(27, np.float32)
    for i in range(depth + 1):
        for j in range(height + 1):
            for cell in range(i * steps[0] + j * steps[1], i * steps[0] + j * steps[1] + width + 1):
                if not doubtful[np.uint64(cell)]:
                    continue
                for axis in range(3):
                    for edge in range(4):
                        at = np.uint64(cell + (edge >> 1) * across[axis][0] + (edge & 1) * across[axis][1])
                        for part in range(3):
                            edges[axis, edge, part] = flat[part, at + np.uint64(steps[axis])] - flat[part, at]
                        edges[axis, edge, axis] += 1
                if not (_bound(edges, rows, shares, sums) >= least and np.isfinite(sums.sum())):
                    return True
    return False
