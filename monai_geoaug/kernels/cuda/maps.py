"""``plain.map_points`` in Triton. A point is a tuple of three blocks of coordinates."""

import triton
import triton.language as tl

from monai_geoaug.kernels import plain
from monai_geoaug.kernels.cuda.table import AFTER, BEFORE, FIELD

_NEWTON_STEPS, _RESCUE_STEPS, _STALLED = map(tl.constexpr, (plain.NEWTON_STEPS, plain.RESCUE_STEPS, plain.STALLED))
_CONVERGED = tl.constexpr(1e-3)  # A step, in cells.


@triton.jit
def cell(x: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Along one axis, the lower voxel of each point's cell and its place in the cell. NaN goes to the first voxel."""
    x = tl.minimum(tl.where(x > 0, x, 0.0), (size - 1).to(tl.float32))
    low = tl.minimum(x.to(tl.int32), tl.maximum(size - 2, 0))
    return low, x - low.to(tl.float32)


@triton.jit
def corners(first: tl.tensor, steps: tl.tuple) -> tl.tuple:
    """The values at the eight corners of each cell, first axis slowest."""
    i, j, k = steps
    a, b, c, d = first, first + j, first + i, first + (i + j)
    near = tl.load(a), tl.load(a + k), tl.load(b), tl.load(b + k)
    return near + (tl.load(c), tl.load(c + k), tl.load(d), tl.load(d + k))  # noqa: RUF005


@triton.jit
def blend(c: tl.tuple, place: tl.tuple) -> tl.tuple:
    """The interpolant within a cell, and its three derivatives, which the compiler drops where they are not used."""
    x, y, z = place
    e0, e1, e2, e3 = c[1] - c[0], c[3] - c[2], c[5] - c[4], c[7] - c[6]
    r0, r2 = c[0] + z * e0, c[4] + z * e2
    near_slope, far_slope = c[2] + z * e1 - r0, c[6] + z * e3 - r2
    near = r0 + y * near_slope
    across = r2 + y * far_slope - near
    near_edge = e0 + y * (e1 - e0)
    along = near_edge + x * (e2 + y * (e3 - e2) - near_edge)
    return near + x * across, across, near_slope + x * (far_slope - near_slope), along


@triton.jit
def sizes_at(words: tl.tensor) -> tl.tuple:
    return tl.load(words).to(tl.int32), tl.load(words + 1).to(tl.int32), tl.load(words + 2).to(tl.int32)


@triton.jit
def _row(row: tl.tensor, p: tl.tuple) -> tl.tensor:
    return tl.load(row + 3) + tl.load(row) * p[0] + tl.load(row + 1) * p[1] + tl.load(row + 2) * p[2]


@triton.jit
def _transform(words: tl.tensor, p: tl.tuple) -> tl.tuple:
    matrix = words.to(tl.pointer_type(tl.float32))
    return _row(matrix, p), _row(matrix + 4, p), _row(matrix + 8, p)


@triton.jit
def _shifts(field: tl.tensor, sizes: tl.tuple, p: tl.tuple) -> tl.tuple:
    """``blend`` of each component of the displacement."""
    i, x = cell(p[0], sizes[0])
    j, y = cell(p[1], sizes[1])
    k, z = cell(p[2], sizes[2])
    plane = sizes[1] * sizes[2]
    # A constant last step saves half the addresses. On a lattice one point wide, what it reaches has no weight.
    steps = tl.where(sizes[0] > 1, plane, 0), tl.where(sizes[1] > 1, sizes[2], 0), 1
    first, volume = field + (i * plane + j * sizes[2] + k), sizes[0] * plane
    u = blend(corners(first, steps), (x, y, z))
    v = blend(corners(first + volume, steps), (x, y, z))
    return u, v, blend(corners(first + 2 * volume, steps), (x, y, z))


@triton.jit
def _varies(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Zero beyond the lattice, where the displacement is constant."""
    return tl.where((x >= 0) & (x < (size - 1).to(tl.float32)), 1.0, 0.0)


@triton.jit
def _newton(field: tl.tensor, sizes: tl.tuple, p: tl.tuple, goal: tl.tuple) -> tl.tuple:
    """The Newton step from ``p`` towards the point that is sent to ``goal``, by Cramer's rule, and the squared miss."""
    a, b, c = _shifts(field, sizes, p)
    x, y, z = _varies(p[0], sizes[0]), _varies(p[1], sizes[1]), _varies(p[2], sizes[2])
    a0, a1, a2 = a[1] * x + 1, a[2] * y, a[3] * z
    b0, b1, b2 = b[1] * x, b[2] * y + 1, b[3] * z
    c0, c1, c2 = c[1] * x, c[2] * y, c[3] * z + 1
    u, v, w = goal[0] - p[0] - a[0], goal[1] - p[1] - b[0], goal[2] - p[2] - c[0]
    m0, m1, m2 = b1 * c2 - b2 * c1, b2 * c0 - b0 * c2, b0 * c1 - b1 * c0
    n0, n1, n2 = v * c2 - b2 * w, b0 * w - v * c0, v * c1 - b1 * w
    scale = 1 / (a0 * m0 + a1 * m1 + a2 * m2)
    dx, dy = (u * m0 - a1 * n0 + a2 * n2) * scale, (a0 * n0 + u * m1 + a2 * n1) * scale
    return dx, dy, (u * m2 - a0 * n2 - a1 * n1) * scale, u * u + v * v + w * w


@triton.jit
def _length(dx: tl.tensor, dy: tl.tensor, dz: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(tl.abs(dx), tl.abs(dy)), tl.abs(dz))


@triton.jit
def _next_step(accept: tl.tensor, newton: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.where(accept, tl.minimum(tl.maximum(newton, -2.0), 2.0), step * 0.5)


@triton.jit
def _rescue(field: tl.tensor, sizes: tl.tuple, goal: tl.tuple, stalled: tl.tensor) -> tl.tuple:
    """``plain._rescue``. A block in which no point has stalled takes no step."""
    x, y, z = goal
    longest, count = tl.max(tl.where(stalled, 1.0, 0.0), 0), 0
    while (longest >= _CONVERGED) & (count < _RESCUE_STEPS):
        dx, dy, dz, miss = _newton(field, sizes, (x, y, z), goal)  # noqa: RUF059
        length = _length(dx, dy, dz)
        share = 0.5 / tl.maximum(length, 1.0)
        x, y, z = x + share * dx, y + share * dy, z + share * dz
        longest = tl.max(tl.where(stalled, length, 0.0), 0)
        count += 1
    return x, y, z


@triton.jit
def _solve(field: tl.tensor, sizes: tl.tuple, goal: tl.tuple) -> tl.tuple:
    """``plain._solve``. A block stops as soon as its own points have converged."""
    x, y, z = goal
    dx = tl.full(x.shape, 0.0, tl.float32)
    dy, dz, error = dx, dx, dx + float("inf")
    longest, count = tl.full((), 1.0, tl.float32), 0
    while (longest >= _CONVERGED) & (count < _NEWTON_STEPS):
        nx, ny, nz, miss = _newton(field, sizes, (x + dx, y + dy, z + dz), goal)
        accept = (miss < error) | (_length(dx, dy, dz) < 0.01)
        x, y, z = tl.where(accept, x + dx, x), tl.where(accept, y + dy, y), tl.where(accept, z + dz, z)
        error = tl.where(accept, miss, error)
        dx, dy, dz = _next_step(accept, nx, dx), _next_step(accept, ny, dy), _next_step(accept, nz, dz)
        longest = tl.max(_length(dx, dy, dz), 0)
        count += 1
    stalled = error > _STALLED
    rx, ry, rz = _rescue(field, sizes, goal, stalled)
    return tl.where(stalled, rx, x + dx), tl.where(stalled, ry, y + dy), tl.where(stalled, rz, z + dz)


@triton.jit
def map_points(table: tl.tensor, item: tl.tensor, voxel: tl.tuple, INVERTED: tl.constexpr) -> tl.tuple:
    """Send voxels of the output through the map whose words start at ``item``."""
    field, sizes = (table + tl.load(item + FIELD)).to(tl.pointer_type(tl.float32)), sizes_at(item)
    p = _transform(item + BEFORE, (voxel[0].to(tl.float32), voxel[1].to(tl.float32), voxel[2].to(tl.float32)))
    if INVERTED:
        moved = _solve(field, sizes, p)
    else:
        u, v, w = _shifts(field, sizes, p)
        moved = p[0] + u[0], p[1] + v[0], p[2] + w[0]
    return _transform(item + AFTER, moved)
