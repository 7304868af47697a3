"""A few of a scan's voxels, by which it is told from its mirror image, and from another scan that has its id."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Grid, images
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.probes import correlations
from monai_geoaug.geometry.provenance import PlacementError

_POINTS = {2: 24, 3: 10}
# On real scans, strong noise, blur, bias and dropout leave the likeness above this; a shift by 8% takes it below.
_LEAST_LIKENESS = 0.33
_LEAST_LEAD = 0.1  # The share of its lead over each mirror image that the tied image must keep.
_LEAST_SEEN = 100
_SECONDS_BETWEEN_CHECKS = 0.05


@functools.lru_cache(maxsize=1024)
def indices(shape: tuple[int, ...]) -> np.ndarray:
    """(dims, n): a lattice of voxels that is its own mirror image along each axis."""
    count = _POINTS[len(shape)]
    halves = [((np.arange(count // 2) + 0.5) * size / count).astype(np.int64) for size in shape]
    axes = [np.concatenate([half, size - 1 - half[::-1]]) for half, size in zip(halves, shape, strict=True)]
    return np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(shape), -1)


@functools.lru_cache(maxsize=1024)
def _indices_on(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
    return torch.from_numpy(indices(shape)).to(device).unbind()


def read(image: Image, grid: Grid) -> Tensor:
    """The (channels, n) values at ``indices``, on the image's device."""
    values = images.in_dims(images.voxels(image), grid).detach()
    return images.picked(values, _indices_on(grid.shape, values.device))


@functools.cache
def blank(dims: int) -> Tensor:
    """The signature that any image passes."""
    return torch.zeros(_POINTS[dims] ** dims, dtype=torch.float32)


def standardised(values: Tensor) -> np.ndarray:
    """(channels, n) values as one row: without outliers, centred and of unit length.

    Ranks would not do: the least noise shuffles those of the background, which is most of many scans.
    """
    row = np.nan_to_num(values.float().mean(0).numpy(force=True).astype(float), posinf=0, neginf=0)
    low, high = np.sort(row)[[len(row) // 100, -1 - len(row) // 100]]
    row = row.clip(low, high) if low < high else row
    row -= row.mean()
    return (row / (np.linalg.norm(row) or 1.0)).astype(np.float32)


def signature_of(image: Image, grid: Grid) -> Tensor:
    """The signature that a tie holds of an image on this grid."""
    return torch.from_numpy(standardised(read(image, grid)))


@functools.cache
def _symmetries(alike: tuple[int, ...]) -> np.ndarray:
    """The order of a signature's points after each flip, and swap of axes that are ``alike``; the first is none."""
    dims = len(alike)
    places = np.arange(_POINTS[dims] ** dims).reshape((_POINTS[dims],) * dims)
    flips = [axes for count in range(dims + 1) for axes in itertools.combinations(range(dims), count)]
    orders = [order for order in itertools.permutations(range(dims)) if tuple(alike[n] for n in order) == alike]
    return np.stack([np.flip(places.transpose(order), axes).ravel() for order in orders for axes in flips])


def _laplacian(values: np.ndarray, dims: int) -> np.ndarray:
    """Its product with another signature is the product of their gradients."""
    lattice = values.reshape((_POINTS[dims],) * dims)
    result = np.zeros_like(lattice)
    for axis in range(dims):
        source, target = lattice.swapaxes(0, axis), result.swapaxes(0, axis)
        step = source[1:] - source[:-1]
        target[1:] += step
        target[:-1] -= step
    return result.ravel()


def changed(what: str) -> PlacementError:
    return PlacementError(
        f"The image has no metadata to go by, and {what} since it was tied, so it can no longer be placed. Move "
        "flips, crops and other spatial transforms after the geodesic transform, or put GeodesicAlignd behind them "
        "while the metadata lasts."
    )


def check_orientation(signature: Tensor, shape: tuple[int, ...], values: Tensor) -> None:
    """Raise unless ``values`` were read from the image of this signature and shape, in the same orientation.

    Gradients are compared, because a head's outline is the same in a mirror and a bias field is not.
    """
    now, then = standardised(values), signature.numpy()
    if not then.any():
        return
    details = _laplacian(then, len(shape))[_symmetries(tuple(map(shape.index, shape)))]
    own = details @ then
    likeness = details @ now / (np.sqrt(own[0] * (_laplacian(now, len(shape)) @ now)) or 1.0)
    if likeness.max() < _LEAST_LIKENESS:
        raise changed("has been moved, or changed beyond recognition,")
    if (likeness[0] - likeness < _LEAST_LEAD * (1 - own / own[0]) - 1e-4).any():
        raise changed("has been flipped or turned")


def lead(values: Tensor, own: np.ndarray, others: np.ndarray) -> float:
    """How much of a signature's lead over every other scan's some values keep: 1 for its own, about 0 for others."""
    if len(own) < _LEAST_SEEN:
        return 1.0
    now, apart = correlations(standardised(values), np.vstack([own, others])), 1 - correlations(own, others)
    distinct = apart > 1e-3
    return float(((now[0] - now[1:])[distinct] / apart[distinct]).min()) if distinct.any() else 1.0


class DeviceChecks:
    """Checks of images on a GPU that do not wait for it: the values are copied back, and a later call looks at them.

    The first check waits, so that a pipeline that is always wrong fails at once. After it a few are made each second.
    """

    def __init__(self) -> None:
        self._lock, self._last = threading.Lock(), -math.inf
        self._pending: tuple[torch.Event, Callable[[], None]] | None = None

    def submit(self, device: torch.device, values: Callable[[], Tensor], check: Callable[[Tensor], None]) -> None:
        """Have ``check`` called with ``values()``: now on the CPU, and on another device soon or not at all."""
        if device.type == "meta":
            return
        if device.type == "cpu":
            check(values())
            return
        with self._lock:
            if self._last == -math.inf:
                check(values().cpu())
            elif time.monotonic() - self._last < _SECONDS_BETWEEN_CHECKS:
                return
            elif self._pending is None or self._pending[0].query():
                earlier, copied = self._pending, values().to("cpu", non_blocking=True)
                self._pending = _recorded_event(device), functools.partial(check, copied)
                if earlier:
                    earlier[1]()
            self._last = time.monotonic()


def _recorded_event(device: torch.device) -> torch.Event:
    return torch.accelerator.current_stream(device).record_event()


CHECKS = DeviceChecks()
