"""The training samples of a joint run: in memory, and tied to the model."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from monai_geoaug.atlas.recognition import row_in
from monai_geoaug.execution.tables import concatenate
from monai_geoaug.geometry import Grid
from monai_geoaug.io import Cohort, Scan
from monai_geoaug.models.mgaug.likelihood import Likelihood, Observations
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.placement.locate import locate
from monai_geoaug.placement.tie import Tie
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import Volume

type Task = Literal["classification", "segmentation"]


class TrainingSample(NamedTuple):
    """``answer`` is a class, or a (1, *spatial) segmentation on the image's grid. With no tie it is not deformed."""

    image: Tensor
    answer: Tensor
    grid: Grid
    tie: Tie | None


def _answer(scan: Scan, task: Task) -> Tensor | None:
    if task == "classification":
        if scan.group is None or not scan.group.isdecimal():
            raise ValueError(
                f"The class of {scan.name} is {scan.group!r}. Classification needs a class_key under which every "
                "sample has the index of its class among the network's outputs."
            )
        return torch.tensor(int(scan.group))
    if scan.label is None or scan.label_grid is None:
        return None
    return Volume(scan.label[None], scan.label_grid).resample(scan.grid, mode="label")[0]


def _tied(model: MGAug, scan: Scan, row: int | None) -> tuple[Tie | None, Grid]:
    """No tie for a scan that the fit has already reported as failed. Any other that cannot be placed is an error."""
    tie = model.tie(scan.source, group=scan.group) if row is None else model.member(row)
    return (None, scan.grid) if tie.failed else (tie, locate(model, scan.source, tie=tie).grid)


def samples_of(
    model: MGAug, cohort: Cohort, task: Task, likelihoods: Sequence[Likelihood]
) -> tuple[list[TrainingSample], dict[int, Observations]]:
    """The labelled samples, and for each template the observations of all its scans."""
    options, samples, failed = model.fitted.options, [], []
    observed: dict[int, list[Observations]] = {}
    for n, scan in enumerate(cohort):
        tie, grid = _tied(model, scan, row_in(model.fitted, cohort, n))
        if (answer := _answer(scan, task)) is not None:
            samples.append(TrainingSample(scan.image, answer, grid, tie))
        if tie is None:
            failed.append(scan.name)
            continue
        subject = registration_image(scan, options.channel, None, options.lesion_labels)
        subject = subject.transformed(grid.voxel_to_world @ scan.grid.world_to_voxel)
        blind = model.blind(tie)
        found = likelihoods[tie.group].observe([subject], torch.tensor(blind.pose[None]), blind.momenta)
        observed.setdefault(tie.group, []).append(found)
    if not any(sample.tie for sample in samples):
        raise ValueError(
            f"No scan that the model can deform has a segmentation under {options.label_key!r}. Add labelled scans."
        )
    if len(shapes := {tuple(sample.image.shape) for sample in samples}) > 1:
        raise ValueError(
            f"The labelled images must have one shape to be batched, not {sorted(shapes)}. Add "
            "ResizeWithPadOrCropd to transform=."
        )
    if failed:
        warnings.warn(
            f"{len(failed)} scan(s), {failed[0]} first, could not be registered in the fit and are not deformed.",
            stacklevel=3,
        )
    return samples, {group: concatenate(rows) for group, rows in observed.items()}
