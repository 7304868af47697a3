"""One network: its augmentation, its training and its Dice."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import nibabel
from torch import Tensor

from benchmarks.accuracy import baselines, store
from benchmarks.accuracy.cohorts import DATA, Cohort, prepare, read
from benchmarks.accuracy.fits import fitted
from benchmarks.accuracy.network import RECIPE, Augment, Segmenter, train
from benchmarks.accuracy.residual import restyled
from benchmarks.data import KEYS, mean_dice
from monai_geoaug import (
    GeodesicSubspace,
    GeodesicTTAInferer,
    MGAug,
    Model,
    RandGeodesicAppearanced,
    RandGeodesicDeformd,
    RandomGeodesics,
    RegistrationSettings,
    propagate_labels,
)
from monai_geoaug.io import atomic_path

_MODELS: dict[str, type[Model]] = {"random": RandomGeodesics, "mgaug": MGAug}
_TEACHING: dict[str, Any] = {"num_samples": 8}
_VIEW_OPTIONS = "num_samples", "fusion", "include_original", "padding_mode"


@dataclass(frozen=True)
class Arm:
    """A training augmentation.

    Attributes:
        kind: ``"affine"``, ``"elastic"``, ``"bspline"``, ``"random"``, ``"atlas"``, ``"pairwise"``, ``"mgaug"``,
            ``"appearance"``, or ``"residual"`` for learned appearance.
        options: arguments of its field or its transform.
        model: arguments of its model or its fit. Under ``teacher``, the arm whose predictions guide that fit.
        affine: the strength of the random affine; see ``ranges``.
        shift: the strength of its translation.
        prob: the share of the samples that are augmented.
        sharpen: whether those are sharpened.
        propagated: the share of the samples that are unlabelled scans, with labels from ``propagate_labels``.
    """

    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    affine: float = 0.0
    shift: float = 0.0
    prob: float = 1.0
    sharpen: bool = False
    propagated: float = 0.0


def ranges(strength: float, shift: float, data: str) -> dict[str, Any]:
    """At strength one: 0.15 radians, a tenth in size and three voxels, about and along each axis."""
    limits = 0.15 * strength, 0.1 * strength, 3 * DATA[data].spacing * shift
    return {f"{name}_range": (limit,) * 3 for name, limit in zip(("rotate", "scale", "translate"), limits, strict=True)}


@dataclass(frozen=True)
class Run:
    cohort: Cohort
    arm: Arm

    def settings(self) -> dict[str, Any]:
        """All that decides the network, the library's defaults included."""
        arm = asdict(self.arm)
        if self.arm.kind not in ("affine", "elastic", "bspline"):
            model = _MODELS.get(self.arm.kind, GeodesicSubspace)
            arm["options"] = {"t_range": model.t_range, "num_targets": model.num_targets, **arm["options"]}
            defaults = asdict(RandomGeodesics()) if self.arm.kind == "random" else asdict(RegistrationSettings())
            arm["model"] = {**defaults, **arm["model"]}
        if self.arm.kind == "appearance":
            arm["options"] = store.with_defaults(RandGeodesicAppearanced, arm["options"], "appearance_prob", "mask")
        if "teacher" in self.arm.model:
            arm["model"]["teacher"] = Run(self.cohort, self.arm.model["teacher"]).settings()
        return {**asdict(self.cohort), "arm": arm, "set": DATA[self.cohort.data], "recipe": RECIPE}

    def _augment(self) -> Augment:
        arm, seed, motion = self.arm, self.cohort.seed, ranges(self.arm.affine, self.arm.shift, self.cohort.data)
        if arm.kind in ("affine", "elastic", "bspline"):
            draw = None if arm.kind == "affine" else getattr(baselines, arm.kind)(**arm.options)
            return baselines.warp(draw, motion, arm.prob, arm.sharpen, seed)
        options = {"prob": arm.prob, "sharpen": arm.sharpen, **arm.options, **motion}
        if arm.kind == "appearance":
            donors = self.cohort.unlabelled()
            return RandGeodesicAppearanced(KEYS, self._model(), unlabelled=donors, **options).set_random_state(seed)
        return RandGeodesicDeformd(KEYS, self._model(), **options).set_random_state(seed)

    def _model(self) -> Model:
        kind, options = self.arm.kind, dict(self.arm.model)
        if kind == "random":
            return RandomGeodesics(**options)
        if "teacher" in options:
            options["guesses"] = Run(self.cohort, options.pop("teacher")).guesses()
        return fitted(self.cohort, "atlas" if kind in ("appearance", "residual") else kind, **options)

    def _scans(self) -> list[dict[str, Any]]:
        scans, cohort = read(self.cohort.labelled()), self.cohort
        if share := self.arm.propagated:
            others = read(propagate_labels(cohort.mixed(), store.FOLDER / "propagated", progress=False))
            return scans * max(round(len(others) * (1 / share - 1) / len(scans)), 1) + others
        if self.arm.kind != "residual":
            return scans
        return [new for scan in scans for new in restyled(scan, self._model(), cohort.unlabelled(), cohort.seed)]

    def guesses(self) -> dict[str, str]:
        """For each unlabelled scan's file, that of this network's fused prediction."""
        folder, network = store.path_of("guesses", self._key(_TEACHING), ""), self.network()
        folder.mkdir(exist_ok=True)
        inferer = GeodesicTTAInferer(_atlas(self.cohort.unseeded()), activation="softmax", progress=False, **_TEACHING)
        paths = {item["image"]: folder / Path(item["image"]).name for item in self.cohort.unlabelled()}
        for image, path in paths.items():
            if not path.exists():
                scan = prepare({"image": image})["image"]
                labels = inferer(scan[None], network).as_tensor()[0].max(0).indices.byte()
                with atomic_path(path) as temporary:
                    nibabel.save(nibabel.Nifti1Image(labels.numpy(), scan.affine.numpy()), temporary)
        return {image: str(path) for image, path in paths.items()}

    def network(self) -> Segmenter:
        data, cohort = DATA[self.cohort.data], self.cohort
        weights = store.cached(
            "networks", self.settings(), lambda: train(data, self._scans(), self._augment(), cohort.seed)
        )
        network = Segmenter(data)
        network.load_state_dict(weights)
        return network.eval().requires_grad_(False)

    def dice(self, views: Mapping[str, Any] | None = None) -> float:
        """Mean Dice in percent. ``views`` are the inferer's arguments, with ``affine`` for its ranges' strength."""
        return store.cached("dice", self._key(views), lambda: self._measured(views))

    def is_done(self, views: Mapping[str, Any] | None = None) -> bool:
        return store.path_of("dice", self._key(views)).exists()

    def _key(self, views: Mapping[str, Any] | None) -> Any:
        if views is not None:
            views = {
                "t_range": GeodesicSubspace.view_t_range,
                "num_targets": GeodesicSubspace.view_num_targets,
                **views,
            }
            views = store.with_defaults(GeodesicTTAInferer, views, *_VIEW_OPTIONS)
        return [self.settings(), views]

    def _measured(self, views: Mapping[str, Any] | None) -> float:
        network, data = self.network(), self.cohort.data
        items = self.cohort.scored()
        scans = read(items)
        if views is None:
            scores = (network(scan["image"].as_tensor()[None]) for scan in scans)
        else:
            options = {name: value for name, value in views.items() if name != "affine"}
            model, ties = (
                _atlas(self.cohort.unseeded()),
                [_tie(self.cohort.unseeded(), item["image"]) for item in items],
            )
            motion = ranges(*[views.get("affine", 0)] * 2, data)
            inferer = GeodesicTTAInferer(model, activation="softmax", progress=False, **options, **motion)
            scores = (
                inferer(scan["image"][None], network, tie=tie).as_tensor()
                for scan, tie in zip(scans, ties, strict=True)
            )
        found = [mean_dice(own[0].max(0).indices, scan["label"]) for own, scan in zip(scores, scans, strict=True)]
        return 100 * sum(found) / len(found)


@functools.cache
def _atlas(cohort: Cohort) -> Model:
    """The atlas of the training images. Views never use labels, so all seeds share it."""
    return fitted(cohort, "atlas")


def _tie(cohort: Cohort, path: str) -> Tensor:
    model = _atlas(cohort)
    return store.cached("ties", [model.fingerprint, path], lambda: model.tie(path).to_tensor())
