"""Where a scan lies in a model."""

import functools
import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Grid, affine
from monai_geoaug.geometry.grid import homogeneous

_PARTS = 7
_MOST_AXES = 5
_FIELDS = 9
_HEADER = _FIELDS + _PARTS * (_MOST_AXES + 1)


NOTHING = torch.zeros(0, dtype=torch.float32, device="cpu")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tie:
    """Where one scan lies in one model, as ``model.tie`` returns it. All its tensors are on the host.

    Attributes:
        model: the fingerprint of that model.
        view: the scan's grid when it was tied.
        signature: a few of its voxels on that grid, by which a later flip or crop is noticed.
        pose: the affine from the template's world to the scan's.
        group: which of the model's templates that is.
        index: the scan's place in the fitted cohort, or -1.
        score: how well the template fits it, at most one.
        labelled: whether its labels or its class went into this tie.
        failed: whether the registration is not believed, so that the scan gets random geodesics.
        keys_apart: whether another key had the scan's shape but lay elsewhere, which lost metadata would hide.
        momenta: (n, dims, *band): the scan's own from the template, or one to each of its partners.
        partners: (n, dims, dims): the logarithm of each partner's pose; NaN where there is no partner.
        maps: (2, dims, *lattice): the scan's forward map, and what a round trip through it misses by.

    Example::

        tie = Tie.from_tensor(sample["geodesic_tie"])
        print(tie.score, tie.failed)
    """

    model: str
    view: Grid
    pose: np.ndarray
    signature: Tensor = NOTHING
    group: int = 0
    index: int = -1
    score: float = 1.0
    labelled: bool = False
    failed: bool = False
    keys_apart: bool = False
    momenta: Tensor = NOTHING
    partners: Tensor = NOTHING
    maps: Tensor = NOTHING

    def to_tensor(self) -> Tensor:
        """The tie as one flat float32 tensor, of the same length for every scan of a model."""
        arrays = self.view.shape, self.view.voxel_to_world[:-1], self.pose[:-1]
        parts = [*(torch.tensor(array) for array in arrays), self.signature, self.momenta, self.partners, self.maps]
        name = [int(self.model[at : at + 4], 16) for at in range(0, 16, 4)]
        header = [
            *name,
            self.group,
            *divmod(self.index, 1 << 16),
            self.score,
            self.labelled + 2 * self.failed + 4 * self.keys_apart,
        ]
        for part in parts:
            header += [part.ndim, *part.shape, *(0,) * (_MOST_AXES - part.ndim)]
        return torch.cat([part.flatten().float() for part in (torch.tensor(header), *parts)])

    @classmethod
    def from_tensor(cls, packed: Tensor | np.ndarray) -> Tie:
        tensor = torch.as_tensor(packed).as_subclass(Tensor)
        sound = tensor.ndim == 1 and len(tensor) >= _HEADER and tensor.dtype in (torch.float32, torch.float64)
        tensor = tensor.float().cpu()
        values = tensor.numpy()
        spans = _spans(values[_FIELDS:_HEADER].tobytes()) if sound else None
        if spans is None or spans[-1][0].stop != len(values):
            raise ValueError(
                f"Expected one scan's tie as GeodesicAlignd leaves it, not {tensor.dtype} of shape "
                f"{tuple(tensor.shape)}. Keep its key out of other transforms, and do not cast it."
            )
        opening, derived = _unpacked(values[: spans[2][0].stop].tobytes())
        signature, momenta, partners, maps = (tensor[at].view(shape) for at, shape in spans[3:])
        tie = cls(**opening, signature=signature, momenta=momenta, partners=partners, maps=maps)
        tie.__dict__["derived"] = derived
        return tie

    @functools.cached_property
    def derived(self) -> dict[str, Any]:
        """What draws work out from this tie alone, kept for the next draw."""
        return {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Tie:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # As arrays: the tensors may be views of a whole model's, which would be sent along or moved to shared memory.
        held = {name: getattr(self, name) for name in (each.name for each in fields(self))}
        arrays = {name: item.numpy() for name, item in held.items() if isinstance(item, Tensor)}
        return _unpickled, ({name: item for name, item in held.items() if name not in arrays}, arrays)

    def __repr__(self) -> str:
        return f"Tie(model={self.model}, shape={self.view.shape}, score={self.score:.2f}{', failed' * self.failed})"


def _unpickled(others: dict[str, Any], arrays: dict[str, np.ndarray]) -> Tie:
    return Tie(**others, **{name: torch.tensor(array) for name, array in arrays.items()})  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)
def _spans(layout: bytes) -> list[tuple[slice, list[int]]]:
    """Where each part of a packed tie lies, and its shape."""
    spans, start = [], _HEADER
    for axes, *sizes in np.nan_to_num(np.frombuffer(layout, np.float32)).astype(int).reshape(_PARTS, -1).tolist():
        spans.append((slice(start, start := start + math.prod(sizes[:axes])), sizes[:axes]))
    return spans


@functools.lru_cache(maxsize=4096)
def _unpacked(start: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that open a packed tie, and a ``derived`` for all its copies: a cache hands out one every epoch."""
    values = np.frombuffer(start, np.float32)
    header = values[:_FIELDS].tolist()
    shape, view, pose = (values[at].reshape(sizes) for at, sizes in _spans(values[_FIELDS:_HEADER].tobytes())[:3])
    return {
        "model": "".join(f"{int(digits):04x}" for digits in header[:4]),
        "view": Grid(tuple(map(int, shape)), homogeneous(view[:, :-1], view[:, -1])),
        "pose": homogeneous(pose[:, :-1], pose[:, -1]),
        "group": int(header[4]),
        "index": (int(header[5]) << 16) + int(header[6]),
        "score": header[7],
        **{name: bool(int(header[8]) >> n & 1) for n, name in enumerate(("labelled", "failed", "keys_apart"))},
    }, {}


def pose_log(tie: Tie) -> np.ndarray:
    if "log" not in tie.derived:
        tie.derived["log"] = affine.shape_log(tie.pose)
    return tie.derived["log"]
