"""The reference kernels: plain, differentiable torch on any device."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from monai_geoaug.kernels.transfer import moved
from monai_geoaug.kernels.types import MIN_JACOBIAN, LatticeMap, Operators, Padding, Source

_SLAB_VOXELS = {"cpu": 1 << 18}
_ACCELERATOR_SLAB_VOXELS = 1 << 23
NEWTON_STEPS, RESCUE_STEPS = 60, 200
STALLED = 1e-4  # A squared miss, in cells.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

LABEL_REACH = 3
"""How many voxels ``"label"`` looks ahead and behind, to tell a thick structure from a thin one."""


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Suspend autocast, under which coordinates would keep three digits."""
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def upload(values: np.ndarray | Tensor, like: Tensor) -> Tensor:
    """Host values with the dtype and device of ``like``, copied without waiting for that device."""
    host = values if isinstance(values, Tensor) else torch.tensor(values)
    return moved(host.to(like.dtype), like.device)


def along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last ``len(matrices)`` axes by its own (new length, old length) matrix."""
    lead, old = values.shape[: -len(matrices)], values.shape[-len(matrices) :]
    values = functional.linear(values, matrices[-1])
    inner = matrices[-1].shape[0]
    for matrix, length in zip(matrices[-2::-1], old[-2::-1], strict=True):
        values = values.reshape(-1, length, inner)
        values = torch.bmm(matrix.expand(values.shape[0], -1, -1), values)
        inner *= matrix.shape[0]
    return values.view(*lead, *(matrix.shape[0] for matrix in matrices))


def sharpen(values: Tensor, amount: float) -> Tensor:
    """(channels, *spatial) values less ``amount`` times their Laplacian. No channel leaves its finite range.

    An axis counts at a voxel only if both steps along it are finite and not zero, so what is flat stays so.
    """
    result, axes, finite = values.clone(), tuple(range(1, values.ndim)), values.isfinite()
    for axis in (axis for axis in axes if values.shape[axis] > 2):
        steps, inner = values.diff(dim=axis), values.shape[axis] - 2
        before, after = steps.narrow(axis, 0, inner), steps.narrow(axis, 1, inner)
        bend = after - before
        result.narrow(axis, 1, inner).sub_(bend.where(bend.isfinite() & (before != 0) & (after != 0), 0), alpha=amount)
    low, high = values.where(finite, torch.inf).amin(axes, True), values.where(finite, -torch.inf).amax(axes, True)
    return result.clamp(low, high).where(finite, values)


def sharpened(sharpen: Callable[[Tensor, float], Tensor], values: Tensor, amount: float, padding: Padding) -> Tensor:
    """A ``sharpen`` that knows only floats, for any dtype. The step from a fill value is no detail."""
    floats = values if values.is_floating_point() else values.to(blending_dtype(values))
    if isinstance(padding, str):
        result = sharpen(floats, amount)
    else:
        filled = floats == padding
        result = sharpen(floats.masked_fill(filled, torch.nan), amount).masked_fill(filled, padding)
    return result if values.is_floating_point() else rounded(result, values)


def rates(state: Tensor, velocity: Tensor, stencil: Tensor) -> Tensor:
    """Time derivatives of the momentum and of the inverse map (Shen et al., equations 4 and 3).

    EPDiff is in the form ``-(Dv)^T m - div(m v^T)``, with the divergence as the negated transpose of the
    derivative. The geodesic's energy is then conserved exactly in continuous time, on any lattice.

    Args:
        state: (batch, 2, dims, *lattice): the momentum, and the inverse map's displacement.
        velocity: (batch, dims, *lattice).
        stencil: as in ``Operators``.
    """
    dims = velocity.shape[1]
    momentum, displacement = state.unbind(1)

    def difference(field: Tensor, axis: int) -> Tensor:
        return field.roll(-1, axis - dims) - field.roll(1, axis - dims)

    stretch = [(difference(velocity, axis) * momentum).sum(1) for axis in range(dims)]
    momentum_rate, displacement_rate = -stencil * torch.stack(stretch, 1), -velocity
    for axis, speed in enumerate((stencil * velocity).split(1, 1)):
        momentum_rate = momentum_rate - difference(speed * momentum, axis)
        displacement_rate = displacement_rate - speed * difference(displacement, axis)
    return torch.stack([momentum_rate, displacement_rate], 1)


def smooth(field: Tensor, operators: Operators) -> Tensor:
    """Apply the metric's kernel, which turns a momentum into its velocity."""
    return along_axes(along_axes(field, operators.analysis).mul_(operators.gain), operators.synthesis)


class _Smooth(torch.autograd.Function):
    """The kernel is its own adjoint, so autograd need not record its six matrix products."""

    @staticmethod
    def forward(ctx: Any, field: Tensor, operators: Operators) -> Tensor:
        ctx.operators = operators
        return smooth(field, operators)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return smooth(grad, ctx.operators), None


def velocity(momentum: Tensor, operators: Operators) -> Tensor:
    """The (batch, dims, *lattice) initial velocity of (batch, dims, *band) coefficients."""
    with full_precision():
        return along_axes(momentum * operators.root_gain, operators.synthesis)


def peak_speed(momentum: Tensor, operators: Operators) -> float:
    """How many cells the fastest point would cross at its initial velocity."""
    return math.sqrt((velocity(momentum, operators) * operators.to_cells).square().sum(1).max())


def shoot(momentum: Tensor, operators: Operators, steps: int) -> tuple[Tensor, Tensor]:
    """Integrate ``rates`` over unit time by Runge-Kutta 4, from (batch, dims, *band) coefficients.

    Returns:
        The final momentum, and the inverse map's displacement in cells: each (batch, dims, *lattice).
    """

    def slope(state: Tensor) -> Tensor:
        return rates(
            state, (_Smooth.apply if state.requires_grad else smooth)(state[:, 0], operators), operators.stencil
        )

    with full_precision():
        field = along_axes(momentum / operators.root_gain, operators.synthesis)
        state, dt = torch.stack([field, torch.zeros_like(field)], 1), 1 / steps
        for _ in range(steps):
            rate = slope(state)
            end = state.add(rate, alpha=dt / 6)
            for reach, weight in ((dt / 2, dt / 3), (dt / 2, dt / 3), (dt, dt / 6)):
                rate = slope(state.add(rate, alpha=reach))
                end.add_(rate, alpha=weight)
            state = end
    return state[:, 0], state[:, 1] * operators.to_cells


def _cells(source: Source, points: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Along each axis: the index of the lower of the two voxels around each point, and its place between them."""
    lows, fractions = [], []
    for x, size in zip(points, source.values.shape[1:], strict=True):
        if source.padding == "reflection":
            x = size - 0.5 - ((x + 0.5).remainder(2 * size) - size).abs()
        x = x.nan_to_num().clamp(0, size - 1)
        low = x.detach().floor().clamp(max=max(size - 2, 0))
        lows.append(low.long())
        fractions.append(x - low)
    return lows, fractions


def _at(values: Tensor, voxels: Sequence[Any]) -> Tensor:
    return values[:, *voxels]


def _corners(values: Tensor, lows: Sequence[Tensor]) -> list[Tensor]:
    """The values at the 2^dims voxels around each point, first axis slowest."""
    ends = [(low, low + (size > 1)) for low, size in zip(lows, values.shape[1:], strict=True)]
    return [_at(values, corner) for corner in itertools.product(*ends)]


def _blend(corners: list[Tensor], fractions: Sequence[Tensor]) -> Tensor:
    for fraction in reversed(fractions):
        corners = [low + fraction * (high - low) for low, high in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0]


def _nearest(values: Tensor, lows: Sequence[Tensor], fractions: Sequence[Tensor]) -> Tensor:
    return _at(values, [low + (fraction >= 0.5) for low, fraction in zip(lows, fractions, strict=True)])


def _label(values: Tensor, lows: Sequence[Tensor], fractions: Sequence[Tensor]) -> Tensor:
    """The nearest voxel's class, unless it is outvoted at a boundary between two thick structures.

    A vote alone gives smooth outlines but wears thin structures away, and the nearest voxel keeps every volume but
    gives jagged outlines. A class is a voxel's whole vector of channels, so each result is a copy of one voxel.

    With ``offset`` the point less its nearest voxel, ``step`` is ``sign(offset)`` along each axis where
    ``2 * abs(offset) > max(abs(offset))``, and zero along the others. Let ``line(k)`` be the class at
    ``nearest + k * step``, with indices clamped to the image. The result is ``line(1)`` if all of these hold, and
    otherwise ``line(0)``:

    - the corners of the point's cell that hold ``line(1)`` have more than half of the multilinear weight;
    - ``line(k) == line(1)`` for ``k`` from 2 to ``LABEL_REACH``;
    - ``line(-k) == line(0)`` for ``k`` from 1 to ``LABEL_REACH``.
    """
    places = torch.stack(list(fractions)).detach()
    upper = places >= 0.5
    distance = torch.where(upper, 1 - places, places)
    nearest, step = torch.stack(list(lows)) + upper, torch.where(upper, -1, 1) * (2 * distance > distance.amax(0))

    def line(k: int) -> Tensor:
        return _at(values, [x.clamp(0, n - 1) for x, n in zip(nearest + k * step, values.shape[1:], strict=True)])

    own, rival = line(0), line(1)
    wins = _blend([(corner == rival).all(0).to(places.dtype) for corner in _corners(values, lows)], list(places)) > 0.5
    for k in (*range(-LABEL_REACH, 0), *range(2, LABEL_REACH + 1)):
        wins &= (line(k) == (own if k < 0 else rival)).all(0)
    return torch.where(wins, rival, own)


def signed(values: Tensor) -> Tensor:
    """Torch can do little with wide unsigned integers but convert them, so they move about as signed ones."""
    return values.view(_SIGNED[values.dtype]) if values.dtype in _SIGNED else values


def blending_dtype(values: Tensor) -> torch.dtype:
    """The floats in which ``values`` are interpolated. Float32 holds only the integers of up to 24 bits."""
    wide = values.element_size() > 2 and values.dtype != torch.float32 and not values.is_mps
    return torch.float64 if wide else torch.float32


def rounded(floats: Tensor, exact: Tensor) -> Tensor:
    """``floats`` as integers of the dtype of ``exact``, which saturate and never wrap around.

    Where they are ``exact`` as nearly as a float can be, the result is ``exact``, so a flat region keeps all its bits.
    """
    if exact.dtype == torch.bool:
        return floats > 0.5
    limits, floats = torch.iinfo(exact.dtype), floats.round()
    top = math.floor((limits.max + 1) * (1 - torch.finfo(floats.dtype).eps / 2))  # The last float that fits.
    whole = floats.clamp(float(limits.min), float(top)).to(exact.dtype)
    return torch.where(floats == exact.to(floats.dtype), signed(exact), signed(whole)).view(exact.dtype)


def sample(source: Source, points: Tensor) -> Tensor:
    """Read ``source`` at (dims, ...) voxel coordinates. The result is (channels, ...), in the source's dtype."""
    dtype, stored, (lows, fractions) = source.values.dtype, signed(source.values), _cells(source, points)
    if source.mode != "bilinear":
        values = (_nearest if source.mode == "nearest" else _label)(stored, lows, fractions)
    elif dtype.is_floating_point:
        floats = torch.promote_types(dtype, points.dtype)
        values = _blend([corner.to(floats) for corner in _corners(stored, lows)], fractions).to(dtype)
    else:
        blended = _blend(
            [corner.view(dtype).to(blending_dtype(stored)) for corner in _corners(stored, lows)], fractions
        )
        values = signed(rounded(blended, _nearest(stored, lows, fractions).view(dtype)))
    if not isinstance(source.padding, str):
        fill = signed(source.values.new_full((), source.padding))
        values = torch.where(inside(points, stored.shape[1:]), values, fill)
    return values.view(dtype) if dtype in _SIGNED else values


def inside(points: Tensor, shape: Sequence[int]) -> Tensor:
    """Which of the (dims, ...) voxel coordinates lie in the field of view of an image of this shape."""
    within = ((x >= -0.5) & (x <= size - 0.5) for x, size in zip(points, shape, strict=True))
    return functools.reduce(torch.logical_and, within)


def accumulate(
    sample: Callable[[Source, Tensor], Tensor], points: Tensor, values: Tensor, total: Tensor, weight: Tensor | None
) -> None:
    """Wherever ``points`` lie in the view of ``values``, add those to ``total``, and one to ``weight``.

    Args:
        sample: the one in this module, or its equal.
        points: (dims, *shape) voxel coordinates in ``values``.
        values: (channels, *spatial), float32.
        total: (channels, *shape), float32 and contiguous.
        weight: (*shape), likewise, or None.
    """
    total += sample(Source(values, padding=0.0), points)
    if weight is not None:
        weight += inside(points, values.shape[1:])


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The multilinear interpolant at ``points``, and its (channels, dims, ...) derivatives."""
    lows, fractions = _cells(Source(values), points)
    corners, derivatives = _corners(values, lows), []
    for axis, (x, size) in enumerate(zip(points, values.shape[1:], strict=True)):
        bit = 1 << (len(fractions) - 1 - axis)
        edges = [corners[n + bit] - corners[n] for n in range(len(corners)) if not n & bit]
        derivatives.append(_blend(edges, fractions[:axis] + fractions[axis + 1 :]) * ((x >= 0) & (x <= size - 1)))
    return _blend(corners, fractions), torch.stack(derivatives, 1)


def transform(matrix: np.ndarray | Tensor, points: Tensor) -> Tensor:
    """Apply a homogeneous matrix to (dims, ...) points.

    Written without a matrix product, which autocast and TF32 would round to a few digits.
    """
    dims = points.shape[0]
    columns = upload(matrix, points)[:dims].T.reshape(dims + 1, dims, *(1,) * (points.ndim - 1))
    result = columns[dims]
    for axis in range(dims):
        result = torch.addcmul(result, columns[axis], points[axis])
    return result


def indices(shape: Sequence[int], like: Tensor, start: int = 0) -> Tensor:
    """The (dims, *shape) coordinates of a grid's voxels, counted from ``start`` along the first axis."""
    axes = [torch.arange(size, dtype=like.dtype, device=like.device) for size in shape]
    return torch.stack(torch.meshgrid(axes[0] + start, *axes[1:], indexing="ij"))


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """The displacement of one map after another, all (dims, *lattice) in cells of one lattice."""
    return sample(Source(outer), indices(inner.shape[1:], inner) + inner) + inner


def regrid(displacement: Tensor, new_to_old: np.ndarray, shape: Sequence[int]) -> Tensor:
    """A displacement on another lattice and in its cells. ``new_to_old`` is the affine between their indices."""
    shifts = sample(Source(displacement), transform(new_to_old, indices(shape, displacement)))
    return transform(np.pad(np.linalg.inv(new_to_old[:-1, :-1]), (0, 1)), shifts)


def _newton(displacement: Tensor, points: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The Newton step from each point towards the one that is sent to ``goal``, and the squared miss before it."""
    shift, jacobian = slopes(displacement, points)
    identity, miss = torch.eye(len(goal), dtype=goal.dtype, device=goal.device), goal - points - shift
    step = torch.linalg.solve_ex(jacobian.movedim((0, 1), (-2, -1)) + identity, miss.movedim(0, -1)[..., None])
    return step.result[..., 0].movedim(-1, 0), miss.square().sum(0)


def _rescue(displacement: Tensor, goal: Tensor) -> Tensor:
    """Short steps that are never refused. They are slow, but cross a squeezed cell at which ``_solve`` stalls."""
    points = goal
    for _ in range(RESCUE_STEPS):
        step = _newton(displacement, points, goal)[0]
        points = points + step / (2 * step.abs().amax(0).clamp(min=1))
        if step.abs().amax() < 1e-3:
            break
    return points


def _solve(displacement: Tensor, goal: Tensor) -> Tensor:
    """The points that ``p + displacement(p)`` sends to ``goal``: Newton's method, halving steps that overshoot."""
    points, step, error = goal, torch.zeros_like(goal), torch.full_like(goal[0], math.inf)
    for _ in range(NEWTON_STEPS):
        trial = points + step
        newton, miss = _newton(displacement, trial, goal)
        # A short step is taken even if it does not help: it crosses the cell wall where the slope changes.
        accept = (miss < error) | (step.abs().amax(0) < 0.01)
        points, error = torch.where(accept, trial, points), torch.where(accept, miss, error)
        step = torch.where(accept, newton.clamp(-2, 2), step / 2)
        if step.abs().amax() < 1e-3:
            break
    points, stalled = points + step, error > STALLED
    if stalled.any():
        points[:, stalled] = _rescue(displacement, goal[:, stalled])
    return points


def map_points(mapping: LatticeMap, points: Tensor) -> Tensor:
    """Send (dims, ...) points through ``mapping``."""
    displacement = upload(mapping.displacement, points)
    points = transform(mapping.before, points)
    points = _solve(displacement, points) if mapping.inverted else points + sample(Source(displacement), points)
    return transform(mapping.after, points)


def map_grid(mapping: LatticeMap, shape: Sequence[int]) -> Tensor:
    """Where ``mapping`` sends each voxel of a grid: (dims, *shape)."""
    return torch.cat([map_points(mapping, slab) for slab in _slabs(shape, mapping.displacement)], 1)


def _slabs(shape: Sequence[int], like: Tensor) -> Iterator[Tensor]:
    planes = max(1, _SLAB_VOXELS.get(like.device.type, _ACCELERATOR_SLAB_VOXELS) // math.prod(shape[1:]))
    return (indices((min(planes, shape[0] - at), *shape[1:]), like, at) for at in range(0, shape[0], planes))


@full_precision()
def warp(mapping: LatticeMap, shape: Sequence[int], sources: Sequence[Source]) -> list[Tensor]:
    """Resample sources that share one grid; ``mapping`` sends the voxels of ``shape`` to theirs."""
    parts = []
    for slab in _slabs(shape, mapping.displacement):
        points = map_points(mapping, slab)
        parts.append([sample(source, points) for source in sources])
    return [torch.cat(slabs, 1) for slabs in zip(*parts, strict=True)]


@functools.cache
def bernstein_terms(dims: int) -> np.ndarray:
    """How a cell's Jacobian determinant is bounded: (coefficients, terms) weights, with rows that sum to one.

    Inside a cell each column of the Jacobian is a convex mix of the cell's edges along that axis. A term picks one
    edge an axis (first axis slowest); their determinants average to the Bernstein coefficients of the polynomial,
    the least of which is a lower bound on it.
    """
    edges = list(itertools.product((0, 1), repeat=dims - 1))
    degrees = [
        tuple(np.sum([np.insert(edge, axis, 0) for axis, edge in enumerate(term)], axis=0))
        for term in itertools.product(edges, repeat=dims)
    ]
    member = np.array([[degree == row for degree in degrees] for row in sorted(set(degrees))], dtype=np.float32)
    return member / member.sum(1, keepdims=True)


@full_precision()
def folds(displacement: Tensor) -> Tensor:
    """Whether ``p + displacement(p)`` may fold anywhere, between and beyond the lattice's points too."""
    dims = displacement.shape[0]
    padded = functional.pad(displacement.detach()[None], (1, 1) * dims, mode="replicate")[0]
    cells = [size - 1 for size in padded.shape[1:]]
    columns = []
    for axis in range(dims):
        edges = padded.diff(dim=axis + 1)
        edges[axis] += 1
        corners = itertools.product(*([0] if other == axis else [0, 1] for other in range(dims)))
        windows = [edges[(slice(None), *(slice(o, o + n) for o, n in zip(at, cells, strict=True)))] for at in corners]
        columns.append(torch.stack(windows).flatten(2))
    if dims == 2:
        normals = torch.stack([columns[1][:, 1], -columns[1][:, 0]], 1)
    else:
        normals = torch.linalg.cross(columns[1][:, None], columns[2][None], dim=2).flatten(0, 1)
    terms = (columns[0][:, None] * normals[None]).sum(2).flatten(0, 1)
    return ~((upload(bernstein_terms(dims), terms) @ terms).amin() >= MIN_JACOBIAN)
