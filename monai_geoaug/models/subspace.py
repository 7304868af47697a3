"""Geodesic subspaces: convex combinations of the momenta that link real scans (Shen et al., section 3)."""

import io
import os
import pickle
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas import pairwise
from monai_geoaug.atlas.cohort import FitOptions, FittedCohort
from monai_geoaug.atlas.fitting import CohortFitter, cohort_of, fit_executor
from monai_geoaug.atlas.recognition import row_in, row_of
from monai_geoaug.augment.in_plane import slice_axis
from monai_geoaug.augment.integration import Draw, integrate
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import Sample
from monai_geoaug.execution.executor import Executor
from monai_geoaug.geometry import Deformation
from monai_geoaug.geometry.provenance import LabelAffine, PlacementError
from monai_geoaug.io import Cohort, Scan
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.io.scan import load_image
from monai_geoaug.io.storage import State
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.placement.locate import locate
from monai_geoaug.placement.tie import Tie, pose_log
from monai_geoaug.registration import RegistrationSettings
from monai_geoaug.registration.volume import RegistrationImage


def _mix(momenta: Tensor, logs: np.ndarray, chosen: list[int], rng: np.random.RandomState) -> tuple[Tensor, np.ndarray]:
    """The chosen rows, mixed with weights that are uniform on the simplex."""
    draws, stacked = rng.standard_exponential(len(chosen)).tolist(), momenta.numpy()
    weights = [draw / sum(draws) for draw in draws]
    momentum, log = stacked[chosen[0]] * weights[0], logs[chosen[0]] * weights[0]
    for row, weight in zip(chosen[1:], weights[1:], strict=True):
        momentum += stacked[row] * weight
        log += logs[row] * weight
    return torch.from_numpy(momentum), log


def _pick(rows: np.ndarray, count: int, rng: np.random.RandomState, without: int = -1) -> list[int]:
    """Up to ``count`` different rows, at a cost that does not grow with the cohort."""
    found: dict[int, None] = {}
    while len(found) < min(count + 1, len(rows)):
        found[int(rows[int(rng.random_sample() * len(rows))])] = None
    return [row for row in found if row != without][:count]


class GeodesicSubspace(FittedModel):
    """Deforms a scan along the geodesic towards another real scan's shape, or a mix of several, and a little beyond.

    Make one with ``fit`` or ``load_model``.

    Example::

        model = GeodesicSubspace.fit(train_files)
        model.save("liver.safetensors")
        transform = RandGeodesicDeformd(["image", "label"], model=model, prob=0.5)
    """

    kind: ClassVar[str] = "subspace"

    def __init__(self, fitted: FittedCohort, transform: Any = None, references: Cohort | None = None) -> None:
        super().__init__(fitted, transform)
        self._references = references

    @classmethod
    def fit(
        cls,
        data: Any,
        *,
        strategy: Literal["atlas", "pairwise"] = "atlas",
        fold: Fold = None,
        transform: Any = None,
        image_key: str = "image",
        label_key: str = "label",
        label_affine: LabelAffine = None,
        mask_key: str | None = None,
        id_key: str | None = None,
        class_key: str | None = None,
        channel: int | None = None,
        lesion_labels: Collection[int] | int | None = None,
        max_scans: int | None = None,
        template: Any = None,
        settings: RegistrationSettings | None = None,
        device: str | torch.device | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        distributed: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> GeodesicSubspace:
        """Learn how a cohort's anatomy varies.

        Args:
            data: dictionaries, paths or MetaTensors; a folder; a datalist file; or a MONAI dataset. Labels are
                optional, scan by scan: unlabelled scans are targets like any other.
            strategy: ``"atlas"`` registers each scan once, to a template. ``"pairwise"`` registers each to up to
                ten others, as the paper does.
            fold: the fold to hold out, of a datalist or of nnU-Net's splits, or ``"all"``. Data with folds needs it.
            transform: deterministic preprocessing, so as to fit on what the network will see.
            image_key: where a dictionary has its image.
            label_key: where it has its segmentation. Labels guide registration where they correspond.
            label_affine: for a label with its image's shape and another header: ``"image"`` if it lies on the image
                voxel for voxel, or ``"own"`` if its header is right. Without it, such a label is an error.
            mask_key: where it has a mask, if it has one. The scan is not compared where that is zero.
            id_key: where it has a unique id, for scans that have no file to be recognised by.
            class_key: where it has its class. Each class gets its own template and its own variation.
            channel: which channel to register; by default the first, or a colour picture's brightness.
            lesion_labels: label values whose voxels are left out of the comparison.
            max_scans: how many scans may shape the templates and be targets. The rest are only tied.
            template: an image to use rather than estimate one; with ``class_key``, a dictionary of them.
            settings: the similarity, the metric and the effort of registration.
            device: where to register.
            cache_dir: a folder for each registration's result, from which an interrupted fit resumes.
            distributed: under ``torchrun``, share the work. A process that the others do not join fits alone.
            seed: picks the template's scans and the partners.
            progress: show progress bars.

        Returns:
            The model. A scan that registers poorly is named in a warning, and is never a target.

        Raises:
            ValueError: a scan cannot be read, fewer than two register, or the data has folds and ``fold`` is not given.
            PlacementError: it is unclear where a label lies.

        Example::

            model = GeodesicSubspace.fit([{"image": "a.nii.gz", "label": "a_seg.nii.gz"}, {"image": "b.nii.gz"}])
        """
        if strategy not in ("atlas", "pairwise"):
            raise ValueError(f"strategy must be 'atlas' or 'pairwise', not {strategy!r}.")
        settings = settings or RegistrationSettings()
        options = FitOptions.among(locals())
        cohort = cohort_of(data, options, transform, fold=fold, label_affine=label_affine)
        with fit_executor(progress, cache_dir, distributed, cohort, template, options, strategy) as executor:
            fitter = CohortFitter(cohort, options, executor, device)
            fitted = fitter.run(template)
            if strategy == "pairwise":
                fitted = pairwise.paired(fitter, fitted)
        return cls(fitted, transform, cohort if strategy == "pairwise" else None)

    def _refit(self, data: Any, **arguments: Any) -> GeodesicSubspace:
        return self.fit(data, strategy=self.strategy, **arguments)

    @property
    def strategy(self) -> Literal["atlas", "pairwise"]:
        return "atlas" if self.fitted.scans.pair_momenta is None else "pairwise"

    @property
    def through_template(self) -> bool:
        return self.strategy == "atlas"

    def state(self) -> State:
        return self.fitted.state()

    @classmethod
    def from_state(cls, state: State) -> GeodesicSubspace:
        return cls(FittedCohort.from_state(*state))

    def with_references(self, data: Any, *, transform: Any = None) -> GeodesicSubspace:
        """This pairwise model, able to tie unseen scans by registering them to some of ``data``.

        A model file holds no scan, so a loaded model needs its training scans again, with their preprocessing.

        Args:
            data: some or all of the scans that it was fitted on, given as to ``fit``.
            transform: their preprocessing in that fit.

        Returns:
            A model with the same fingerprint.

        Example::

            model = load_model("pairwise.safetensors").with_references(train_files)
        """
        references = cohort_of(data, self.fitted.options, transform or self._transform, fold="all", labels=False)
        return type(self)(self.fitted, self._transform, references)

    def __reduce__(self) -> tuple[Any, ...]:
        # A user's preprocessing may not pickle. Workers need the references only to tie unseen scans.
        try:
            torch.save(self._references, stream := io.BytesIO())
            return *super().__reduce__(), stream.getvalue()
        except pickle.PicklingError, AttributeError, TypeError:
            return super().__reduce__()

    def __setstate__(self, references: bytes) -> None:
        self._references = torch.load(io.BytesIO(references), weights_only=False)

    def towards(self, image: Any, target: Any, t: float = 1.0) -> Deformation:
        """The deformation at ``t`` along the geodesic from one scan's shape to another's, about its own centre.

        Args:
            image: the scan to deform: a path or a channel-first MetaTensor.
            target: the scan whose shape it is to take.
            t: 0 leaves the scan as it is, and 1 gives it that shape.

        Returns:
            A ``Deformation`` on the grid of ``image``.

        Raises:
            ValueError: the model is pairwise, or the scans belong to different classes.
            PlacementError: either does not register.

        Example::

            halfway = model.towards("a.nii.gz", "b.nii.gz", t=0.5)
        """
        if self.strategy != "atlas":
            raise ValueError("Only a model fitted with strategy='atlas' has a geodesic between any two scans.")
        location, goal = locate(self, load_image(image, "the image"), register=True), self.tie(target)
        if goal.group != location.tie.group:
            raise ValueError("The two scans belong to different classes, whose templates no geodesic links.")
        path = self._path_to(location.tie, goal.momenta[0], pose_log(goal), t)
        (outcome,) = integrate(
            [Draw(Sample({}, {}, location), path, location.grid, None, slice_axis(location.grid, "auto"))]
        )
        return outcome.deformation.seen_from(location.frame)

    def _target(self, tie: Tie, rng: np.random.RandomState, num_targets: int, blind: bool) -> tuple[Tensor, np.ndarray]:
        chosen = _pick(self.fitted.targets[tie.group], num_targets, rng, without=tie.index)
        return _mix(self.fitted.momenta(blind), self.fitted.pose_logs(blind), chosen, rng)

    def _path(self, tie: Tie, rng: np.random.RandomState, t: float, num_targets: int, blind: bool) -> GeodesicPath:
        if self.strategy == "atlas":
            return super()._path(tie, rng, t, num_targets, blind)
        logs = tie.partners.numpy()
        momentum, log = _mix(
            tie.momenta, logs, _pick(np.flatnonzero(np.isfinite(logs[:, 0, 0])), num_targets, rng), rng
        )
        return GeodesicPath(tie, self.fitted.atlases[tie.group].space, None, momentum, log - pose_log(tie), t)

    def _completed(self, tie: Tie, scan: Scan, image: RegistrationImage) -> Tie:
        if self.strategy == "atlas":
            return super()._completed(tie, scan, image)
        fit, cohort = self.fitted, self._references
        rows = {} if cohort is None else {row_in(self.fitted, cohort, n): n for n in range(len(cohort))}
        own = row_of(fit, scan.source, scan.scan_id)
        candidates = [row for row in fit.targets[tie.group].tolist() if row in rows and row != own]
        if cohort is None or not candidates:
            raise PlacementError(
                f"To tie {scan.name}, a pairwise model must register it to some of the scans it was fitted on. Give "
                "it those with model.with_references(train_files), or fit with strategy='atlas'."
            )
        fitter, count = CohortFitter(cohort, fit.options, Executor(), image.image.values.device), pairwise.slots(fit)
        chosen = pairwise.choose(candidates, count, [fit.options.seed])
        partners = ((fitter.prepared(cohort[rows[row]]), fit.poses(blind=True)[row]) for row in chosen)
        found = pairwise.momenta_towards(fitter, fit.atlases[tie.group], image, torch.tensor(tie.pose), partners, count)
        return replace(tie, momenta=found.momenta[0], partners=found.logs[0])
