"""The labelled scans whose labels are carried to others, and which of their registrations to believe."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid, affine
from monai_geoaug.io import Scan
from monai_geoaug.io.labels import numbered
from monai_geoaug.io.scan import label_values, realised
from monai_geoaug.kernels import Source
from monai_geoaug.label_fusion import lesions
from monai_geoaug.label_fusion.correction import Correction
from monai_geoaug.label_fusion.voting import Tally, Voter, agreement, vote
from monai_geoaug.registration.affine import MOST_STRETCH
from monai_geoaug.registration.label_loss import dice
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import check_same_dims, pull_between
from monai_geoaug.registration.volume import Subject, Volume

# Like anatomy agrees by 0.7 to 0.85. A loose registration brings other anatomy up to about 0.55.
_LEAST_SHARE = 0.8  # Of the typical agreement.
_THRESHOLDS = 0.35, 0.6  # The upper one is for sources that are unusually alike, such as two scans of one patient.
_TRIED_SOURCES, _TRIED_UNLABELLED = 5, 5
_LEAST_TRIED_VOXELS = 100  # A smaller class may miss its place by a voxel and overlap nothing.


class Lesson(NamedTuple):
    """What a rehearsal showed: the agreement of a typical registration, and how to mend the votes."""

    typical: float
    correction: Correction


@dataclass(frozen=True, eq=False)
class Panel:
    """The labelled scans, ready to vote. Their labels are indices into the (channels, classes) ``palette``."""

    sources: Sequence[tuple[Subject, Volume]]
    palette: np.ndarray
    settings: RegistrationSettings

    @classmethod
    def of(
        cls,
        scans: Sequence[Scan],
        labels: Sequence[Any],
        prepare: Callable[..., Subject],
        settings: RegistrationSettings,
        lesion_labels: Collection[int] = (),
        ignore_label: int | None = None,
    ) -> Panel:
        """``labels`` are the scans' segmentations as the user gave them."""
        names = [f"the label of {scan.name}" for scan in scans]
        grids = [scan.label_grid or scan.grid for scan in scans]
        arrays = [
            label_values(realised(own, name, "label"), grid, name)
            for own, grid, name in zip(labels, grids, names, strict=True)
        ]
        palette, indices = numbered(arrays, names)
        sources = []
        for scan, array, classes, grid, name in zip(scans, arrays, indices, grids, names, strict=True):
            check_same_dims(scans[0], scan)
            lesion = lesions.voxels_of(array, lesion_labels)
            ignored = lesions.voxels_of(array, () if ignore_label is None else [ignore_label])
            classes = lesions.abstaining(classes, grid, lesion, ignored)
            if classes.max() <= 0:
                raise ValueError(
                    f"There is only background in {name}, apart from lesions and the ignore label. Pass that scan as "
                    "unlabelled, or leave it out."
                )
            mask = torch.from_numpy(lesion).int() if lesion.any() else None
            subject = replace(prepare(replace(scan, label=mask, label_grid=grid), lesion_labels=[1]), label=None)
            sources.append((subject, Volume(torch.from_numpy(classes)[None].to(subject.image.values.device), grid)))
        return cls(sources, palette, settings)

    def _registered(self, scan: Subject) -> list[tuple[float, Voter]]:
        """Each source with its agreement, unless it had to be stretched beyond belief."""
        found = []
        for source, label in self.sources:
            voter = Voter(source, label, pull := pull_between(source, scan, self.settings))
            if affine.stretch((pull.after @ pull.before)[:-1, :-1]) < MOST_STRETCH[scan.grid.dims]:
                found.append((agreement(scan, voter), voter))
        return found

    def label(self, scan: Subject, lesson: Lesson) -> Tensor | None:
        """A scan's (*spatial) classes, or None if no source registers to it about as well as is typical."""
        voters = _believed(self._registered(scan), lesson.typical)
        return lesson.correction(scan, vote(scan, voters)) if voters else None

    def rehearse(self, unlabelled: Iterable[Subject], min_dice: float) -> Lesson:
        """Label some sources by the others, which must find their classes.

        A lone source is only registered to some ``unlabelled`` scans, and teaches no correction.
        """
        if len(self.sources) == 1:
            return self._rehearse_alone(itertools.islice(unlabelled, _TRIED_UNLABELLED), checked=min_dice > 0)
        trials, pairs = [], []

        def examples() -> Iterator[tuple[Subject, Tally, Tensor]]:
            for n, (scan, label) in enumerate(self.sources[:_TRIED_SOURCES]):
                trials.append(replace(self, sources=[*self.sources[:n], *self.sources[n + 1 :]])._registered(scan))
                if voters := _believed(trials[-1], 0.0):
                    truth, certain = _truth(label, scan.grid)
                    seen = torch.stack([_knows(voter, scan.grid) for voter in voters]).any(0) & (truth >= 0)
                    tally = vote(scan, voters)
                    pairs.append(torch.stack([truth, tally.classes[0]])[:, seen])
                    yield scan, tally, truth.masked_fill(~(seen & certain), -1)

        correction = Correction.learned(examples())
        if not pairs:
            raise ValueError("The labelled scans cannot be registered to each other. Do all show the same anatomy?")
        if poor := self._poor_classes(torch.cat(pairs, 1), 2 * len(pairs) * _LEAST_TRIED_VOXELS, min_dice):
            raise ValueError(
                f"These label values do not carry over from one labelled scan to another: {', '.join(poor)}. Lesions "
                "never do, nor does what is labelled in only some scans, and either would teach wrong labels. Name "
                "them in lesion_labels, train on the labelled scans alone, or lower min_dice."
            )
        return Lesson(_typical(trials), correction)

    def _rehearse_alone(self, unlabelled: Iterable[Subject], *, checked: bool) -> Lesson:
        """With no other label to go by, a lesion is a class that stands out here and that most scans do not show."""
        trials, faded = [], defaultdict(list)
        for scan in unlabelled:
            trials.append(self._registered(scan))
            for voter in _believed(trials[-1], 1.0) if checked else ():
                for number, gone in lesions.faded(scan, voter).items():
                    faded[number].append(gone)
        if lacking := [str(self._values[n]) for n, gone in sorted(faded.items()) if np.mean(gone) > 0.5]:
            raise ValueError(
                f"These label values stand out in the labelled scan, but not in the others: {', '.join(lacking)}. If "
                "they are lesions, name them in lesion_labels. If every scan has them, pass min_dice=0."
            )
        return Lesson(_typical(trials), Correction({}))

    @property
    def _values(self) -> list[Any]:
        """Each class as the user's labels hold it."""
        return self.palette.T.tolist() if len(self.palette) > 1 else self.palette[0].tolist()

    def _poor_classes(self, both: Tensor, least_voxels: int, min_dice: float) -> list[str]:
        """Described, the classes on which two rows of labels disagree."""
        sizes = both.flatten().bincount(minlength=self.palette.shape[1])
        overlaps = dice(both[0], both[1], torch.arange(len(sizes)).to(both))
        poor = ((sizes >= least_voxels) & (overlaps < min_dice)).nonzero()[:, 0].tolist()
        return [f"{self._values[n]} (Dice {overlaps[n]:.2f})" for n in poor if n]


def _knows(voter: Voter, grid: Grid) -> Tensor:
    """Where on a grid the voter has the anatomy in view, and does not abstain."""
    return voter.subject.image.onto(grid, voter.pull)[1] & (voter.label.onto(grid, voter.pull, "nearest")[0][0] >= 0)


def _truth(label: Volume, grid: Grid) -> tuple[Tensor, Tensor]:
    """A label on its image's grid, and where it is certain.

    Halfway between two classes of a coarser label it is not: always rounding one way would teach a shift.
    """
    points = label.locate(grid)
    (low,), (high,) = (kernels.sample(Source(label.values, "nearest"), points + nudge) for nudge in (-0.01, 0.01))
    return high.int() * kernels.inside(points, label.grid.shape), low == high


def _believed(registered: Sequence[tuple[float, Voter]], typical: float) -> list[Voter]:
    return [voter for score, voter in registered if score >= np.clip(_LEAST_SHARE * typical, *_THRESHOLDS)]


def _typical(trials: Iterable[Sequence[tuple[float, Voter]]]) -> float:
    return float(np.median([score for trial in trials for score, _ in trial] or [0.0]))
