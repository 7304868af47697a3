"""Fit a cohort: build its templates, and register every scan to its own."""

import contextlib
import functools
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas, Registration, return_maps
from monai_geoaug.atlas.cohort import FitOptions, FittedCohort, ScanTable
from monai_geoaug.atlas.template import atlas_around, build_atlas, downsample_for_template, with_labels
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.reach import reach_of
from monai_geoaug.execution.executor import Executor, cache_key
from monai_geoaug.execution.ranks import process_group
from monai_geoaug.execution.tables import with_rows
from monai_geoaug.io import Cohort, Scan, as_scan, group_name
from monai_geoaug.placement.signature import signature_of
from monai_geoaug.placement.tie import Tie
from monai_geoaug.registration.pair import registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage

_TEMPLATE_SCANS = {2: 64, 3: 24}
_VOTERS = 24
_TRIALS, _TRIAL_T = 64, 1.5
_UNKNOWN = -1  # The class of what nobody annotated. No negative class guides a registration.
_NAMES_SHOWN = 5


def cohort_of(data: Any, options: FitOptions, transform: Any = None, **arguments: Any) -> Cohort:
    keys = {name: getattr(options, name) for name in ("image_key", "label_key", "mask_key", "id_key", "class_key")}
    return Cohort(data, transform=transform, **keys, **arguments)


def _task(cohort: Cohort, template: Any, settings: Sequence[Any]) -> dict[str, str]:
    """Digests of what the processes of one fit must share. Paths may differ between machines, so they do not count."""
    scans = [
        (cohort.given(n), cohort[n].label)
        if cohort.in_memory(n)
        else (cohort.file_fingerprint(n), cohort.file_fingerprint(n, label=True))
        for n in range(len(cohort))
    ]
    # Machines round differently, so a transform is judged by the gist of one result.
    first = cohort[0].image
    given = template if isinstance(template, Mapping) else {} if template is None else {None: template}
    return {
        "data": cache_key(scans, cohort.ids, cohort.groups),
        "transforms": cache_key(tuple(first.shape), f"{first.double().square().mean():.2e}"),
        "templates": cache_key({group_name(name): as_scan(image).image for name, image in given.items()}),
        "settings": cache_key(settings),
    }


@contextlib.contextmanager
def fit_executor(
    progress: bool,
    cache_dir: str | os.PathLike[str] | None,
    distributed: bool,
    cohort: Cohort,
    template: Any,
    *settings: Any,
) -> Iterator[Executor]:
    with registering(), process_group(distributed, lambda: _task(cohort, template, settings)) as group:
        yield Executor(progress, cache_dir, group)


def _with_maps(atlas: Atlas, found: Registration) -> Registration:
    return found._replace(maps=torch.stack([return_maps(atlas.space, momentum) for momentum in found.momenta]))


def _register(atlas: Atlas, images: Sequence[RegistrationImage]) -> Registration:
    return _with_maps(atlas, atlas.register(images))


def _guide(atlas: Atlas, images: Sequence[RegistrationImage], poses: Tensor, momenta: Tensor) -> Registration:
    return _with_maps(atlas, atlas.guided(images, poses, momenta))


def _reach(fit: FittedCohort, group: int, blind: bool) -> float:
    """From trial draws between the targets. Test-time views need a ``blind`` one, which owes nothing to a label."""
    rng, rows, atlas = np.random.RandomState(0), fit.targets[group], fit.atlases[group]
    momenta, logs, paths = fit.momenta(blind), fit.pose_logs(blind), []
    for row in rng.permutation(rows)[:_TRIALS]:
        maps = return_maps(atlas.space, momenta[row])
        tie = Tie(model="", view=fit.view(row), pose=fit.poses(blind)[row].numpy(), maps=maps)
        for other in rng.permutation(rows[rows != row])[: -(-_TRIALS // len(rows))]:
            direction, rate = momenta[other] - momenta[row], logs[other] - logs[row]
            paths.append(GeodesicPath(tie, atlas.space, momenta[row], direction, rate, _TRIAL_T))
    return reach_of(paths)


@dataclass(frozen=True)
class CohortFitter:
    """One fit in progress. Only one batch of full scans is in memory at a time."""

    cohort: Cohort
    options: FitOptions
    executor: Executor
    device: Any = None

    @functools.cached_property
    def dims(self) -> int:
        return self.cohort[0].grid.dims

    def scan(self, index: int) -> Scan:
        scan = self.cohort[index]
        if scan.grid.dims != self.dims:
            raise ValueError(
                f"{scan.name} is {scan.grid.dims}D, but {self.cohort.name(0)} is {self.dims}D. "
                "Fit one model on each kind."
            )
        if scan.label is None or self.cohort.ignore_label is None:
            return scan
        return replace(scan, label=scan.label.masked_fill(scan.label == self.cohort.ignore_label, _UNKNOWN))

    def prepared(
        self, scan: Scan, *, labels: bool = False, anatomy: Collection[int] | None = None
    ) -> RegistrationImage:
        """If ``anatomy`` lists the classes that correspond between patients, any other is taken for a lesion."""
        lesions = set(self.options.lesion_labels)
        if anatomy is not None and scan.label is not None:
            lesions |= set(np.unique(scan.label.numpy()).tolist()) - {0, _UNKNOWN, *anatomy}
        subject = registration_image(scan, self.options.channel, self.device, lesions)
        return subject if labels else replace(subject, label=None)

    def run(self, template: Any = None) -> FittedCohort:
        groups = sorted(set(self.cohort.groups), key=lambda name: (len(name or ""), name))
        members = [[n for n, own in enumerate(self.cohort.groups) if own == name] for name in groups]
        for name, own in zip(groups, members, strict=True):
            if len(own) < 2:
                raise ValueError(
                    f"{self.cohort.name(own[0])} is the only scan{f' of class {name!r}' if name else ''}, and "
                    "variation can be learned from no fewer than two. Add unlabelled scans, or use RandomGeodesics."
                )
        chosen = self._chosen(members)
        atlases = [self._atlas(name, own, template) for name, own in zip(groups, chosen, strict=True)]
        # One lattice shape for all, so that the ties of different classes can be collated.
        shape = np.median([atlas.space.lattice.shape for atlas in atlases], 0).astype(int).tolist()
        atlases = [replace(a, space=replace(a.space, lattice=a.template.grid.resized(shape))) for a in atlases]
        scans: Any = None
        identities: dict[int, list[str]] = {}
        channels: set[int] = set()
        for group, (atlas, own) in enumerate(zip(atlases, members, strict=True)):
            task = functools.partial(self._registered, atlas, group)
            for rows, (found, names, counts) in self.executor.map("Registering", task, own, atlas.batch):
                scans = with_rows(scans, len(self.cohort), rows, found)
                identities.update(zip(rows, names, strict=True))
                channels |= counts
                del found  # Or it would outlive the next batch.
            self._guide_all(atlas, own, scans)
        fit = FittedCohort(
            options=self.options,
            groups=groups,
            atlases=[atlas.to("cpu") for atlas in atlases],
            scans=scans,
            identities=[identities[n] for n in range(len(self.cohort))],
            label_identities=[self.cohort.file_fingerprint(n, label=True) for n in range(len(self.cohort))],
            typical_scores=[float(scans.scores[own].quantile(0.5)) for own in members],
            typical_confidences=[float(scans.confidences[own].quantile(0.5)) for own in members],
            channels=channels.pop() if len(channels) == 1 else None,
            in_mm=not (scans.view_affines == torch.eye(self.dims + 1)).all(),
            preprocessed=self.cohort.preprocessed,
            given_template=template is not None,
        )
        scans.targets.copy_(self._targets(fit, members, chosen))
        return replace(fit, reaches=[[_reach(fit, n, blind) for blind in (False, True)] for n in range(len(groups))])

    def _chosen(self, members: Sequence[list[int]]) -> list[list[int]]:
        """For each class, in random order, the scans that may shape its template and be its targets."""
        rng, share = np.random.default_rng(self.options.seed), (self.options.max_scans or np.inf) / len(self.cohort)
        return [rng.permutation(own)[: max(round(min(share, 1) * len(own)), 2)].tolist() for own in members]

    def _atlas(self, group: str | None, chosen: Sequence[int], template: Any) -> Atlas:
        if template is None:
            distinct = {}  # A list may repeat a scan to weigh it in training, and the template would then show it.
            for image in (downsample_for_template(self.prepared(self.scan(n))) for n in chosen):
                distinct[cache_key(image.image.values)] = image
                if len(distinct) == _TEMPLATE_SCANS[self.dims]:
                    break
            return build_atlas([*distinct.values()] * (1 + (len(distinct) == 1)), self.options.settings, self.executor)
        given: dict[str | None, Any] = (
            {group_name(k): v for k, v in template.items()} if isinstance(template, Mapping) else {None: template}
        )
        if group not in given:
            raise ValueError(
                f"template must be one image, or with class_key a dictionary with one for class {group!r}."
            )
        scan = as_scan(given[group], "the template")
        if scan.grid.dims != self.dims:
            raise ValueError(f"The template is {scan.grid.dims}D, but the scans are {self.dims}D.")
        channel = self.options.channel if len(scan.image) > 1 else None
        return atlas_around(registration_image(scan, channel, self.device), self.options.settings)

    def _registered(self, atlas: Atlas, group: int, rows: Sequence[int]) -> tuple[ScanTable, list[list[str]], set[int]]:
        """These scans' rows of the table, their fingerprints, and their numbers of channels."""
        scans, signed = [self.scan(n) for n in rows], self.options.id_key is not None
        found = self.executor.cached(Registration, _register, atlas, [self.prepared(scan) for scan in scans])
        table = ScanTable(
            **found._replace(confirmed=torch.zeros(len(rows), dtype=torch.bool))._asdict(),
            blind_poses=found.poses,
            blind_momenta=found.momenta,
            groups=torch.full([len(rows)], group),
            targets=torch.zeros(len(rows), dtype=torch.bool),
            has_labels=torch.tensor([scan.label is not None and bool(scan.label.any()) for scan in scans]),
            in_memory=torch.tensor([self.cohort.in_memory(n) for n in rows]),
            view_shapes=torch.tensor([scan.grid.shape for scan in scans]),
            view_affines=torch.from_numpy(np.stack([scan.grid.voxel_to_world for scan in scans])),
            # A signature is most of a small image, so it is kept only where an id can stand for the scan.
            signatures=torch.stack([signature_of(scan.image, scan.grid) for scan in scans]).half() if signed else None,
        )
        return table, list(map(self.cohort.fingerprints, rows, scans, strict=True)), {len(scan.image) for scan in scans}

    def _guide_all(self, atlas: Atlas, members: Sequence[int], table: ScanTable) -> None:
        """Refine the rows of those of these scans that have labels, guided by the labels that they agree on."""
        labelled, poses, momenta = [n for n in members if table.has_labels[n]], table.poses, table.momenta
        if len(labelled) < 2 or not self.options.settings.label_weight:
            return
        voters = ((self.prepared(self.scan(n), labels=True).label, n) for n in labelled[:_VOTERS])
        atlas = with_labels(atlas, ((label, poses[n], momenta[n]) for label, n in voters if label))
        anatomy = atlas.template.label.values.unique().tolist() if atlas.template.label else []

        def task(at: Sequence[int]) -> Registration:
            subjects = [self.prepared(self.scan(n), labels=True, anatomy=anatomy) for n in at]
            return self.executor.cached(Registration, _guide, atlas, subjects, poses[list(at)], momenta[list(at)])

        for at, found in self.executor.map("Following labels", task, labelled, atlas.batch):
            with_rows(table, len(self.cohort), at, found._replace(scores=table.scores[list(at)]))

    def _targets(self, fit: FittedCohort, members: Sequence[list[int]], chosen: Sequence[list[int]]) -> Tensor:
        """Which scans are fit to be targets. The others are reported."""
        targets, poor = torch.zeros(len(self.cohort), dtype=torch.bool), []
        for group, (own, allowed) in enumerate(zip(members, chosen, strict=True)):
            bad = fit.outliers(group)
            targets[allowed] = True
            targets[bad] = False
            poor += bad
            if targets[own].sum() < 2:
                raise ValueError(
                    f"Fewer than two scans could be registered. These match no other: {self._listed(fit, bad)}. "
                    "Do all show the same anatomy?"
                )
        if poor and self.executor.rank == 0:
            warnings.warn(
                f"{len(poor)} of {len(self.cohort)} scans registered poorly and are left out of the targets: "
                f"{self._listed(fit, poor)}. Check that they show the same anatomy, with a true affine.",
                stacklevel=2,
            )
        return targets

    def _listed(self, fit: FittedCohort, rows: Sequence[int]) -> str:
        names = [f"{self.cohort.name(n)} (score {fit.scans.scores[n]:.2f})" for n in rows[:_NAMES_SHOWN]]
        return ", ".join(names) + (f" and {len(rows) - len(names)} more" if len(rows) > len(names) else "")
