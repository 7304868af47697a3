"""Learn where voting goes wrong from the labelled scans, each voted on by the others, and mend that in new scans.

The idea is Wang et al.'s corrective learning (NeuroImage, 2011). Here each pair of touching classes has a logistic
regression that chooses between the two, wherever they share the votes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import nearest_orthogonal
from monai_geoaug.label_fusion.voting import Votes, blurred, box_of
from monai_geoaug.registration.volume import RegistrationImage

_CONTESTED = 1e-3  # The runner-up's least share of the votes.
_SCALES, _OUTLINES = (0.7, 1.5), (1.0, 2.5)  # Sigmas, in the scan's finest voxels: of the image, and of the votes.
_MARGIN = 8
_MOST_EXAMPLES = 10_000  # From each scan, for each pair of classes.
_LEAST_RIDGE, _ROUNDS = 2.0, 30
_TRUST = 1.5  # Without examples, the weight of the first feature, a third of the votes' log odds. The others have none.
# The odds from which a voxel goes to a structure, not the background. Dice is greatest at a probability of Dice / 2.
_LEAST_ODDS = 0.72

type Pair = tuple[int, int]


class ContestedVoxels(NamedTuple):
    """The (dims, n) voxels whose votes are shared by two classes, and the (n, features) evidence for the second."""

    pair: Pair
    voxels: Tensor
    evidence: Tensor


def _groups(keys: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each distinct key, with the places that hold it."""
    ordered, places = keys.sort(stable=True)
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    return zip(distinct.tolist(), places.split(counts.tolist()), strict=True)


def _slopes(values: Tensor, voxels: Tensor, grid: Grid) -> Tensor:
    """(dims, n) central differences, per finest voxel and along the world's axes, so that all scans agree on them."""
    last = voxels.new_tensor(values.shape)[:, None] - 1
    steps = torch.eye(grid.dims).to(voxels)[..., None]
    own = [values[tuple((voxels + step).minimum(last))] - values[tuple((voxels - step).clamp(min=0))] for step in steps]
    return kernels.upload(grid.world_to_voxel[:-1, :-1].T * grid.spacing.min() / 2, values) @ torch.stack(own)


def _seen_by_class(image: Tensor, grid: Grid, votes: Votes, label: int, voxels: Tensor) -> Tensor:
    """Rows for these voxels: a class's brightness nearby, the spread of that, its votes, and its outlines.

    An outline is the votes blurred, and their slopes.
    """
    low, high = (ends.cpu().numpy() for ends in torch.aminmax(voxels, dim=1))
    low, high = np.maximum(low - _MARGIN, 0), np.minimum(high + 1 + _MARGIN, grid.shape)
    share = (box_of(votes.shares, low, high) * (box_of(votes.classes, low, high) == label)).sum(0)
    image, voxels = box_of(image, low, high), voxels - voxels.new_tensor(low)[:, None]
    at, lit = tuple(voxels), share * image
    outlines = [blurred(share, grid, sigma) for sigma in _OUTLINES]
    nearby = blurred(lit, grid, _OUTLINES[-1])[at] / outlines[-1][at]
    spread = ((share * (image - lit.sum() / share.sum()).square()).sum() / share.sum()).sqrt()
    rows = [row for outline in outlines for row in (outline[at], *_slopes(outline, voxels, grid))]
    return torch.stack([nearby, spread.expand_as(nearby), share[at], *rows])


def _evidence(first: Tensor, second: Tensor, shades: Tensor, edge: Tensor) -> Tensor:
    """(features, n), from the votes' odds to their lead, given two classes' rows and the image's values and slopes."""
    (_, _, other), (nearby, spread, own) = first[:3], second[:3]
    odds = ((own + 3 * _CONTESTED) / (other + 3 * _CONTESTED)).log() / 3
    smooth, normal, wide, heading = (second[3:] - first[3:]).split([1, len(edge)] * 2)
    unusual, edge = ((values / (2 * spread + 1e-3)).clamp_(-4, 4) for values in (shades - nearby, edge))
    normal = normal / (normal.square().sum(0).sqrt() + 1e-3)
    of_votes = odds[None], torch.ones_like(smooth), smooth, wide, normal, normal.square(), 5 * heading
    return torch.cat([*of_votes, unusual, unusual.abs(), edge, normal * edge, normal * unusual[1], (own - other)[None]])


def _slice_means(values: Tensor, voxels: Tensor, grid: Grid) -> list[Tensor]:
    """Along each of the world's axes, each voxel's mean over its slice. A protocol may part two classes at a slice."""
    axes = np.abs(nearest_orthogonal(grid.voxel_to_world[:-1, :-1])).argmax(1)
    counts = (voxels[axis].bincount() for axis in axes)
    return [
        (values.new_zeros(len(count)).index_add_(0, voxels[axis], values) / count)[voxels[axis]]
        for axis, count in zip(axes, counts, strict=True)
    ]


def contested_voxels(scan: RegistrationImage, votes: Votes) -> Iterator[ContestedVoxels]:
    """The contested voxels of a scan, by their pair of classes."""
    grid, image = scan.grid, scan.image.values[0]
    voxels = (votes.shares[1] > _CONTESTED).nonzero().T
    pairs = votes.classes[(slice(None), *voxels)].sort(0).values.long()
    seen, count = image.new_empty(3 + len(_OUTLINES) * (1 + grid.dims), pairs.numel()), voxels.shape[1]
    for label, places in _groups(pairs.flatten()):
        seen[:, places] = _seen_by_class(image, grid, votes, label, voxels[:, places % count])
    scales = [image, *(blurred(image, grid, sigma) for sigma in _SCALES)]
    shades, edge = torch.stack([values[tuple(voxels)] for values in scales]), _slopes(scales[1], voxels, grid)
    for key, places in _groups(pairs[0] << 32 | pairs[1]):
        own = voxels[:, places]
        evidence = _evidence(seen[:, places], seen[:, places + count], shades[:, places], edge[:, places])
        by_slice = _slice_means(evidence[-1], own, grid)
        yield ContestedVoxels(divmod(key, 1 << 32), own, torch.stack([*evidence, *by_slice], 1))


def _regression(scans: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Logistic weights, from each scan's evidence and whether the second class was right.

    A scan's voxels err together, so the fewer the scans, the more the weights are drawn towards plain voting. The steps
    follow Jaakkola and Jordan's bound, which cannot overshoot as Newton's do.
    """
    evidence, second = (torch.cat(part).double() for part in zip(*scans, strict=True))
    ridge = torch.eye(evidence.shape[1]).to(evidence) * (_LEAST_RIDGE + len(evidence) / len(scans) ** 4)
    pull, weights = evidence.T @ (second - 0.5) + ridge[0] * _TRUST, torch.zeros_like(ridge[0])
    for _ in range(_ROUNDS):
        margins = (evidence @ weights).abs() + 1e-6
        weights = torch.linalg.solve(evidence.T * (margins / 2).tanh().div(2 * margins) @ evidence + ridge, pull)
    return weights.float()


@dataclass(frozen=True, eq=False)
class Correction:
    """The weights of each pair's evidence. A pair that was not seen in two scans keeps its votes."""

    weights: dict[Pair, Tensor]

    @classmethod
    def learned(cls, examples: Iterable[tuple[RegistrationImage, Votes, Tensor]]) -> Correction:
        """From scans, the votes on them, and their true classes, which are negative where they are unknown."""
        found: dict[Pair, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for scan, votes, truth in examples:
            for pair, voxels, evidence in contested_voxels(scan, votes):
                classes = truth[tuple(voxels)]
                useful = ((classes == pair[0]) | (classes == pair[1])).nonzero()[:, 0]
                if len(useful := useful[:: len(useful) // _MOST_EXAMPLES + 1]):
                    found[pair].append((evidence[useful].cpu(), classes[useful].cpu() == pair[1]))
        return cls({pair: _regression(scans) for pair, scans in found.items() if len(scans) > 1})

    def __call__(self, scan: RegistrationImage, votes: Votes) -> Tensor:
        """The (*spatial) classes of a scan."""
        labels = votes.classes[0].clone()
        for pair, voxels, evidence in contested_voxels(scan, votes) if self.weights else ():
            if pair in self.weights:
                second = evidence @ self.weights[pair].to(evidence) > (0 if pair[0] else math.log(_LEAST_ODDS))
                labels[tuple(voxels)] = torch.where(second, pair[1], pair[0]).to(labels)
        return labels
