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
from monai_geoaug.io.scan import label_values
from monai_geoaug.kernels import Source
from monai_geoaug.label_fusion import lesions
from monai_geoaug.label_fusion.correction import Correction
from monai_geoaug.label_fusion.voting import Votes, WarpedAtlas, agreement, vote
from monai_geoaug.registration.affine import MOST_STRETCH
from monai_geoaug.registration.label_loss import dice
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import register_pair
from monai_geoaug.registration.volume import RegistrationImage, Volume

# Like anatomy agrees by 0.7 to 0.85. A loose registration brings other anatomy up to about 0.55.
_LEAST_SHARE = 0.8  # Of the typical agreement.
_THRESHOLDS = 0.35, 0.6  # The upper one is for sources that are unusually alike, such as two scans of one patient.
_TRIED_SOURCES, _TRIED_UNLABELLED = 5, 5
_LEAST_TRIED_VOXELS = 100  # A smaller class may miss its place by a voxel and overlap nothing.


class Calibration(NamedTuple):
    """What leaving one out showed: the agreement of a typical registration, and how to mend the votes."""

    typical: float
    correction: Correction


@dataclass(frozen=True, eq=False)
class MultiAtlas:
    """The labelled scans, ready to vote. Their labels are indices into the (channels, classes) ``palette``."""

    sources: Sequence[tuple[RegistrationImage, Volume]]
    palette: np.ndarray
    settings: RegistrationSettings

    @classmethod
    def of(
        cls,
        scans: Sequence[Scan],
        prepare: Callable[..., RegistrationImage],
        settings: RegistrationSettings,
        lesion_labels: Collection[int] = (),
        ignore_label: int | None = None,
    ) -> MultiAtlas:
        names = [f"the label of {scan.name}" for scan in scans]
        arrays = list(map(label_values, scans))
        palette, indices = numbered(arrays, names)
        sources = []
        for scan, array, classes, name in zip(scans, arrays, indices, names, strict=True):
            grid = scan.label_grid or scan.grid
            lesion = lesions.voxels_of(array, lesion_labels)
            ignored = lesions.voxels_of(array, () if ignore_label is None else [ignore_label])
            classes = lesions.abstaining(classes, grid, lesion, ignored)
            if classes.max() <= 0:
                raise ValueError(
                    f"There is only background in {name}, apart from lesions and the ignore label. Pass that scan as "
                    "unlabelled, or leave it out."
                )
            mask = torch.from_numpy(lesion).int() if lesion.any() else None
            prepared = replace(prepare(replace(scan, label=mask), lesion_labels=[1]), label=None)
            sources.append((prepared, Volume(torch.from_numpy(classes)[None].to(prepared.image.values.device), grid)))
        return cls(sources, palette, settings)

    def _registered(self, scan: RegistrationImage) -> list[tuple[float, WarpedAtlas]]:
        """Each source with its agreement, unless it had to be stretched beyond belief."""
        found = []
        for source, label in self.sources:
            atlas = WarpedAtlas(source, label, pull := register_pair(source, scan, self.settings))
            if affine.stretch((pull.after @ pull.before)[:-1, :-1]) < MOST_STRETCH[scan.grid.dims]:
                found.append((agreement(scan, atlas), atlas))
        return found

    def label(self, scan: RegistrationImage, calibration: Calibration) -> Tensor | None:
        """A scan's (*spatial) classes, or None if no source registers to it about as well as is typical."""
        atlases = _believed(self._registered(scan), calibration.typical)
        return calibration.correction(scan, vote(scan, atlases)) if atlases else None

    def leave_one_out(self, unlabelled: Iterable[RegistrationImage], min_dice: float) -> Calibration:
        """Label some sources by the others, which must find their classes.

        A lone source is only registered to some ``unlabelled`` scans, and teaches no correction.
        """
        if len(self.sources) == 1:
            return self._calibrate_alone(itertools.islice(unlabelled, _TRIED_UNLABELLED), checked=min_dice > 0)
        trials, pairs = [], []

        def examples() -> Iterator[tuple[RegistrationImage, Votes, Tensor]]:
            for n, (scan, label) in enumerate(self.sources[:_TRIED_SOURCES]):
                trials.append(replace(self, sources=[*self.sources[:n], *self.sources[n + 1 :]])._registered(scan))
                if atlases := _believed(trials[-1], 0.0):
                    truth, certain = _truth(label, scan.grid)
                    seen = torch.stack([_knows(atlas, scan.grid) for atlas in atlases]).any(0) & (truth >= 0)
                    votes = vote(scan, atlases)
                    pairs.append(torch.stack([truth, votes.classes[0]])[:, seen])
                    yield scan, votes, truth.masked_fill(~(seen & certain), -1)

        correction = Correction.learned(examples())
        if not pairs:
            raise ValueError("The labelled scans cannot be registered to each other. Do all show the same anatomy?")
        if poor := self._poor_classes(torch.cat(pairs, 1), 2 * len(pairs) * _LEAST_TRIED_VOXELS, min_dice):
            raise ValueError(
                f"These label values do not carry over from one labelled scan to another: {', '.join(poor)}. Lesions "
                "never do, nor does what is labelled in only some scans, and either would teach wrong labels. Name "
                "them in lesion_labels, train on the labelled scans alone, or lower min_dice."
            )
        return Calibration(_typical(trials), correction)

    def _calibrate_alone(self, unlabelled: Iterable[RegistrationImage], *, checked: bool) -> Calibration:
        """With no other label to go by, a lesion is a class that stands out here and that most scans do not show."""
        trials, faded = [], defaultdict(list)
        for scan in unlabelled:
            trials.append(self._registered(scan))
            for atlas in _believed(trials[-1], 1.0) if checked else ():
                for number, gone in lesions.faded(scan, atlas).items():
                    faded[number].append(gone)
        if lacking := [str(self._values[n]) for n, gone in sorted(faded.items()) if np.mean(gone) > 0.5]:
            raise ValueError(
                f"These label values stand out in the labelled scan, but not in the others: {', '.join(lacking)}. If "
                "they are lesions, name them in lesion_labels. If every scan has them, pass min_dice=0."
            )
        return Calibration(_typical(trials), Correction({}))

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


def _knows(atlas: WarpedAtlas, grid: Grid) -> Tensor:
    """Where on a grid the atlas has the anatomy in view, and does not abstain."""
    in_view = atlas.scan.image.resample(grid, atlas.pull)[1]
    return in_view & (atlas.label.resample(grid, atlas.pull, "nearest")[0][0] >= 0)


def _truth(label: Volume, grid: Grid) -> tuple[Tensor, Tensor]:
    """A label on its image's grid, and where it is certain.

    Halfway between two classes of a coarser label it is not: always rounding one way would teach a shift.
    """
    points = label.map_grid(grid)
    (low,), (high,) = (kernels.sample(Source(label.values, "nearest"), points + nudge) for nudge in (-0.01, 0.01))
    return high.int() * kernels.inside(points, label.grid.shape), low == high


def _believed(registered: Sequence[tuple[float, WarpedAtlas]], typical: float) -> list[WarpedAtlas]:
    return [atlas for score, atlas in registered if score >= np.clip(_LEAST_SHARE * typical, *_THRESHOLDS)]


def _typical(trials: Iterable[Sequence[tuple[float, WarpedAtlas]]]) -> float:
    return float(np.median([score for trial in trials for score, _ in trial] or [0.0]))
