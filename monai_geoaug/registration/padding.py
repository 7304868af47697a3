"""Find what surrounds a scan and is no measurement, by its shape and never by its value."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import ndimage, spatial

type Box = tuple[slice, ...]

_ROUNDING = 1e-5  # Interpolation leaves a constant constant only to about this share.
_LAYERS = 4  # The scanner may pad, and then each program after it.
_LEAST_SIDE = 24  # Voxels. Anything smaller is a circle and a polygon to within one voxel.
_EXACT_SIDE = 96  # Below this, so may a round organ be, and only what spans its image is taken for a view.
_LEAST_SHARE = 0.4  # Of each side: a view that was turned fills more of its image, and a stroke less.
_ON_OUTLINE = 0.9
_MOST_BLENDED = 3  # Layers of voxels in which resampling has mixed the padding with the scan.
_RIM = 2  # As many, for an edge that does not run along the voxels.
_FLAT_FACE = 0.3  # More of its box's face than anything round touches.
_LEAST_FAN = 128  # Pixels across.
_RUNS_OFF = 0.2  # Of one side.
_TONES = 4
_POINTS = 2000


class View(NamedTuple):
    """The part of an image that was measured: a box, and the voxels in that box which are padding all the same."""

    box: Box
    padding: np.ndarray


def dilated(mask: np.ndarray, voxels: int = 1) -> np.ndarray:
    """Grown by a cube. Several times faster than SciPy's."""
    for axis in list(range(mask.ndim)) * voxels:
        old, mask = mask.swapaxes(0, axis), mask.copy()
        new = mask.swapaxes(0, axis)
        new[1:] |= old[:-1]
        new[:-1] |= old[1:]
    return mask


def box_around(mask: np.ndarray) -> Box:
    spans = (np.flatnonzero(mask.any(tuple(set(range(mask.ndim)) - {axis}))) for axis in range(mask.ndim))
    return tuple(slice(int(span[0]), int(span[-1]) + 1) for span in spans)


def margins(box: Box, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(span.start, size - span.stop) for span, size in zip(box, shape, strict=True)]


def equal(image: np.ndarray, value: float) -> np.ndarray:
    return (image >= value - _ROUNDING * abs(value)) & (image <= value + _ROUNDING * abs(value))


def sampled(values: np.ndarray, count: int) -> np.ndarray:
    return values[:: (len(values) // count) | 1]


def is_drawing(values: np.ndarray) -> bool:
    """Whether these are a few flat tones, and so nothing that a scanner measured."""
    return len(np.unique(sampled(values, 25 * _POINTS))) <= _TONES


def _corner_values(image: np.ndarray, padding: np.ndarray) -> list[float]:
    """The values that fill a corner: its voxel and the next along some edge. The commonest comes first."""
    found = []
    for steps in itertools.product((1, -1), repeat=image.ndim):
        turned = tuple(slice(None, None, step) for step in steps)
        corner = image[turned]
        alike = [
            equal(np.moveaxis(corner, axis, -1)[(0,) * (image.ndim - 1)][:3], corner.flat[0]).all()
            for axis in range(image.ndim)
        ]
        if any(alike) and not padding[turned].flat[0]:
            found.append(float(corner.flat[0]))
    return sorted(dict.fromkeys(found), key=found.count, reverse=True)


def _from_outside(blank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The blank voxels that a straight run of such joins to a face, and the (n, dims) points where those runs end."""
    outside, ends = np.zeros_like(blank), []
    for axis, step in itertools.product(range(blank.ndim), (1, -1)):
        rows, marks = (np.moveaxis(mask, axis, -1)[..., ::step] for mask in (blank, outside))
        size = rows.shape[-1]
        depth = np.where(rows.all(-1), size, rows.argmin(-1))
        marks |= np.arange(size) < depth[..., None]
        ending = (depth > 0) & (depth < size)
        ends.append(np.insert(np.argwhere(ending), axis, depth[ending] if step > 0 else size - 1 - depth[ending], 1))
    return outside, np.concatenate(ends)


def _is_circle(points: np.ndarray, least_radius: float, tolerance: float, middle: np.ndarray | None) -> bool:
    terms = np.column_stack([2 * points, np.ones(len(points))])
    centre = np.linalg.lstsq(terms, np.square(points).sum(1))[0][:2]
    if middle is not None and np.abs(centre - middle).max() > 2:
        return False
    radii = np.linalg.norm(points - centre, axis=1)
    radius = np.median(radii)
    return bool(radius > least_radius and np.mean(np.abs(radii - radius) < tolerance) > _ON_OUTLINE)


def _is_turned_box(points: np.ndarray, corners: np.ndarray) -> bool:
    """Whether the points lie on as many faces of their convex hull as a box has."""
    planes = spatial.ConvexHull(np.concatenate([points, corners]), qhull_options="QJ").equations
    points = sampled(points, _POINTS // 4)
    near = np.abs(planes[:, :-1] @ points.T + planes[:, -1:]) < 1
    for _ in range(2 * points.shape[1]):
        near = near[:, ~near[near.sum(1).argmax()]]
    return near.shape[1] < (1 - _ON_OUTLINE) * len(points)


def _is_edge_of_view(outside: np.ndarray, ends: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether an outline is a scanner's circle, or a box that was turned. No anatomy is as exact as those."""
    if sorted(outside.shape)[-2] < _LEAST_SIDE or (~outside).sum() < _LEAST_SHARE**outside.ndim * np.prod(shape):
        return False
    small = sorted(outside.shape)[-2] < _EXACT_SIDE
    share, tolerance = (0.44, 0.55) if small else (0.35, 1.0)
    ends = sampled(ends, _POINTS).astype(float)
    for axes in map(list, itertools.combinations(range(outside.ndim), 2)):
        middle = (np.array(outside.shape)[axes] - 1) / 2 if small else None  # A round organ may be cut in half.
        if _is_circle(ends[:, axes], share * min(shape[axis] for axis in axes), tolerance, middle):
            return True
    if small and sum(inner >= outer - 2 for inner, outer in zip(outside.shape, shape, strict=True)) < 2:
        return False
    corners = np.array(list(itertools.product(*((0, size - 1) for size in outside.shape))))
    return len(ends) > _LEAST_SIDE and _is_turned_box(ends, corners[~outside[tuple(corners.T)]])


def _unblended(image: np.ndarray, box: Box, value: float) -> Box:
    """The box without those layers next to the padding that lie between it and the layer behind, nearly all over."""
    spans = []
    for axis, span in enumerate(box):
        layers, cuts = np.moveaxis(image[box], axis, 0), []
        for step, padded in ((1, span.start > 0), (-1, span.stop < image.shape[axis])):
            gaps = np.abs(layers[::step][: min(_MOST_BLENDED + 1, len(layers) // 4)] - value)
            blended = [np.mean(outer < inner) > _ON_OUTLINE for outer, inner in itertools.pairwise(gaps)]
            cuts.append([*blended, False].index(False) * padded)
        spans.append(slice(span.start + cuts[0], span.stop - cuts[1]))
    return tuple(spans)


def _cut_faces(filled: np.ndarray, box: Box, shape: tuple[int, ...]) -> Box:
    """The box of the ``filled`` voxels, opened to the image's faces wherever they round off and do not end flat."""
    spans = []
    for axis, span in enumerate(box):
        first, last = (np.take(filled, end, axis).mean() > _FLAT_FACE for end in (0, -1))
        spans.append(slice(span.start if first else 0, span.stop if last else shape[axis]))
    return tuple(spans)


def _within(image: np.ndarray, padding: np.ndarray, value: float) -> View | None:
    """The view that is left if this value is padding, and None if it is a background around the anatomy."""
    blank = equal(image, value) | padding
    if blank.all():
        return None
    box = box_around(~blank)
    inner = image[box][~blank[box]]
    if (
        sorted(blank[box].shape)[-2] < _LEAST_SIDE // 3
        or inner.min() == inner.max()
        or (value == 0 and is_drawing(inner))
    ):
        return None
    outside, ends = _from_outside(blank[box])
    boxed = not (~dilated(~outside) & ~padding[box]).any()  # Only chance voxels of this value are left in the box.
    if not boxed and _is_edge_of_view(outside, ends, image.shape):
        outside = np.pad(outside, margins(box, image.shape), constant_values=True)
        return View(box, ~dilated(~dilated(outside, _RIM + 1))[box])  # Opened, since a tip is all blended.
    if image.ndim == 2 and not (
        boxed and (value or outside.size > _LEAST_SHARE**2 * image.size or min(outside.shape) >= 2 * _LEAST_SIDE)
    ):
        return None  # A stroke may well be straight.
    box = _unblended(image, _cut_faces(~outside | padding[box], box, image.shape), value)
    return None if image[box].shape == image.shape else View(box, padding[box])


def field_of_view(image: np.ndarray) -> View:
    """Without any constant border, and any constant outside a circle or a turned box."""
    box, padding = tuple(slice(0, size) for size in image.shape), np.zeros(image.shape, bool)
    for _ in range(_LAYERS):
        views = (_within(image[box], padding, value) for value in _corner_values(image[box], padding))
        if (view := next(filter(None, views), None)) is None:
            break
        box = tuple(slice(old.start + new.start, old.start + new.stop) for old, new in zip(box, view.box, strict=True))
        padding = view.padding
    return View(box, padding)


def continued(image: np.ndarray, padding: np.ndarray) -> np.ndarray:
    """The image with what is typical of its rim in place of the padding, so that a blur finds little edge there."""
    return np.where(padding, np.median(image[dilated(padding) & ~padding]), image) if padding.any() else image


def surround(image: np.ndarray, padding: np.ndarray) -> np.ndarray:
    """The black around a picture that runs off its page, as an ultrasound's fan does. That outline is no anatomy's."""
    if image.ndim == 2 and min(image.shape) >= _LEAST_FAN and not padding.any():
        black = dilated(~dilated(image != image.min(), _RIM), _RIM)
        sides = [1 - np.take(black, end, axis).mean() for axis in (0, 1) for end in (0, -1)]
        if max(sides) > _RUNS_OFF and not is_drawing(image.ravel()):
            parts = ndimage.label(black)[0]
            outer = np.isin(parts, [*parts[[0, -1]].ravel(), *parts[:, [0, -1]].ravel()]) & black
            if outer.mean() < 0.6:
                return dilated(outer, _RIM)
    return padding
