"""Where a scan lies in a model."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous

_PARTS = 7
_MOST_AXES = 5
_FIELDS = 9
_HEADER = _FIELDS + _PARTS * (_MOST_AXES + 1)


def _nothing() -> Tensor:
    return torch.zeros(0, dtype=torch.float32)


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
        momenta: (n, dims, *band): the scan's own from the template, or one to each of its partners.
        partners: (n, dims, dims): the logarithm of each partner's pose; NaN where there is no partner.
        maps: (2, dims, *lattice): the scan's forward map, and what a round trip through it misses by.
    """

    model: str
    view: Grid
    pose: np.ndarray
    signature: Tensor = field(default_factory=_nothing)
    group: int = 0
    index: int = -1
    score: float = 1.0
    labelled: bool = False
    momenta: Tensor = field(default_factory=_nothing)
    partners: Tensor = field(default_factory=_nothing)
    maps: Tensor = field(default_factory=_nothing)

    def to_tensor(self) -> Tensor:
        """The tie as one flat float32 tensor, of the same length for every scan of a model."""
        arrays = self.view.shape, self.view.voxel_to_world[:-1], self.pose[:-1]
        parts = [*(torch.tensor(array) for array in arrays), self.signature, self.momenta, self.partners, self.maps]
        name = [int(self.model[at : at + 4], 16) for at in range(0, 16, 4)]
        header = [*name, self.group, *divmod(self.index, 1 << 16), self.score, self.labelled]
        for part in parts:
            header += [part.ndim, *part.shape, *(0,) * (_MOST_AXES - part.ndim)]
        return torch.cat([part.flatten().float() for part in (torch.tensor(header), *parts)])

    @classmethod
    def from_tensor(cls, packed: Tensor | np.ndarray) -> Tie:
        packed = torch.as_tensor(packed).as_subclass(Tensor)
        damaged = ValueError(
            f"Expected one scan's tie as GeodesicAlignd leaves it, not {packed.dtype} of shape {tuple(packed.shape)}. "
            "Keep its key out of other transforms, and do not cast it."
        )
        if packed.ndim != 1 or len(packed) < _HEADER or packed.dtype not in (torch.float32, torch.float64):
            raise damaged
        packed = packed.cpu().float()
        header = packed[:_HEADER].nan_to_num().tolist()
        rows = np.array(header[_FIELDS:], int).reshape(_PARTS, -1).tolist()
        shapes = [row[1 : 1 + row[0]] for row in rows]
        sizes = [math.prod(shape) for shape in shapes]
        if _HEADER + sum(sizes) != len(packed):
            raise damaged
        parts = [part.view(shape) for part, shape in zip(packed[_HEADER:].split(sizes), shapes, strict=True)]
        view, pose = (homogeneous(part.numpy()[:, :-1], part.numpy()[:, -1]) for part in parts[1:3])
        return cls(
            model="".join(f"{int(digits):04x}" for digits in header[:4]),
            view=Grid(tuple(map(int, parts[0].tolist())), view),
            pose=pose,
            signature=parts[3],
            group=int(header[4]),
            index=(int(header[5]) << 16) + int(header[6]),
            score=header[7],
            labelled=bool(header[8]),
            momenta=parts[4],
            partners=parts[5],
            maps=parts[6],
        )

    @functools.cached_property
    def derived(self) -> dict[str, Any]:
        """What draws work out from this tie alone, kept for the next draw."""
        return {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Tie:
        return self

    def __repr__(self) -> str:
        return f"Tie(model={self.model}, shape={self.view.shape}, score={self.score:.2f})"
