"""Fuse the scores of many views of one scan, holding only their running sum."""

import math
from typing import Literal

import torch
from torch import Tensor

from monai_geoaug.inferers.scores import Activation, probabilities
from monai_geoaug.kernels import Accumulate

type Rule = Literal["mean", "vote"]

_TIE_BREAK = 1e-3  # What the mean counts for in a vote: enough to settle a draw, and too little for anything else.


class Fusion:
    """The running fusion for one scan, into the (classes, *spatial) zeros of ``total``.

    A classifier has no spatial axes. Classes compete where they come from a softmax, or from no activation and are
    several. Otherwise each is its own question, answered at one half.
    """

    def __init__(self, total: Tensor, activation: Activation, rule: Rule, *, details: bool) -> None:
        self.total, self._activation, self._vote, self._details = total, activation, rule == "vote", details
        self._competing = activation != "sigmoid" and len(total) > 1
        self._weight, self._squares = torch.zeros_like(total[0]), torch.zeros_like(total[0])
        self._plain: dict[int, Tensor] = {}
        self.counts: list[Tensor] = []
        """With ``details``: for each view, how many of the scan's voxels it gave to each class."""

    def add(self, scores: Tensor, back: Accumulate | None = None, weight: float = 1.0) -> None:
        """Add one view, given what warps it back onto the scan. The first must be the scan itself."""
        if back is None or self._vote or self._details:
            self._add_with_decisions(scores, back, weight)
            return
        for part, values in probabilities(scores, self._activation):
            back(values, self.total[part], None if part.start else self._weight)

    def _add_with_decisions(self, scores: Tensor, back: Accumulate | None, weight: float) -> None:
        share, seen = torch.full_like(self._weight, weight if back is None else 0), None
        deciding, counts = self._vote or self._details, []
        best = torch.full_like(share, -math.inf)
        winner = torch.zeros_like(share, dtype=torch.int64) if deciding and self._competing else None
        for part, values in probabilities(scores, self._activation):
            if back is not None:
                warped = torch.zeros_like(self.total[part])
                back(values, warped, None if part.start else share)
                values, seen = warped, share > 0
            self.total[part].addcmul_(self._bounded(values), share, value=_TIE_BREAK if self._vote else 1)
            if self._details and self._activation is None:
                self._squares.addcmul_(values.square().sum(0), share)
            if winner is not None:
                for index, plane in enumerate(values, part.start):
                    winner.masked_fill_(plane > best, index)
                    torch.maximum(best, plane, out=best)
            elif deciding:
                chosen = values > 0.5
                if self._vote:
                    self.total[part].addcmul_(chosen, share, value=1 - _TIE_BREAK)
                counts.append(self._completed(part.start, chosen, seen).reshape(len(chosen), -1).sum(1))
        if winner is not None:
            if self._vote:
                self.total.scatter_add_(0, winner[None], share[None] * (1 - _TIE_BREAK))
            counts.append(self._completed(0, winner, seen).flatten().bincount(minlength=len(self.total)))
        self._weight += share
        if self._details and weight == 1:
            self.counts.append(torch.cat(counts))

    def _bounded(self, values: Tensor) -> Tensor:
        """What a view adds to the mean. Raw scores are put on [0, 1] for a vote, which large ones would overrule."""
        if self._activation or not self._vote:
            return values
        return values.sigmoid() if self._competing else values.clamp(0, 1)

    def _completed(self, part: int, labels: Tensor, seen: Tensor | None) -> Tensor:
        """A view's labels, with the plain prediction's where it lost sight of the scan."""
        plain = self._plain.setdefault(part, labels)
        return labels if seen is None else torch.where(seen, labels, plain)

    def finish(self) -> None:
        """Turn ``total`` into the fused probabilities."""
        self.total /= self._weight
        self._plain.clear()

    def labels(self) -> Tensor:
        """(1, *spatial) classes where they compete, or else a (classes, *spatial) mask."""
        return self.total.max(0, keepdim=True).indices if self._competing else (self.total > 0.5).to(torch.uint8)

    def uncertainty(self) -> Tensor:
        """(1, *spatial): the entropy on [0, 1], of the least certain mask for a sigmoid; or the views' deviation."""
        result = torch.zeros_like(self._weight)
        for plane in self.total:
            if self._activation == "sigmoid":
                result = torch.maximum(
                    result, (torch.special.entr(plane) + torch.special.entr((1 - plane).clamp_(min=0))) / math.log(2)
                )
            elif self._activation == "softmax" or self._vote:
                result += torch.special.entr(plane.clamp(min=0)) / math.log(max(len(self.total), 2))
            else:
                result += plane.square()
        if self._activation is None and not self._vote:
            return ((self._squares / self._weight - result).clamp_(min=0) / len(self.total)).sqrt_()[None]
        return result.clamp_(0, 1)[None]
