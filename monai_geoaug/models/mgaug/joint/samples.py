"""The training samples of a joint run: in memory, and tied to the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.geometry import Grid
from monai_geoaug.io import Cohort, Scan
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.models.mgaug.model import MGAug
from monai_geoaug.models.tie import Tie
from monai_geoaug.registration.pair import subject_of
from monai_geoaug.registration.volume import Volume
from monai_geoaug.registration.work import Tensors

Task = Literal["classification", "segmentation"]


class Sample(NamedTuple):
    """``answer`` is a class, a (1, *spatial) segmentation on the image's grid, or None for an unlabelled scan."""

    image: Tensor
    answer: Tensor | None
    grid: Grid
    tie: Tie
    observed: Tensors


def _answer(scan: Scan, task: Task) -> Tensor | None:
    if task == "classification":
        if not (scan.group or "").isdecimal():
            raise ValueError(
                f"The class of {scan.name} is {scan.group!r}. Classification needs a class_key under which every "
                "sample has the index of its class among the network's outputs."
            )
        return torch.tensor(int(scan.group or 0))
    if scan.label is None or scan.label_grid is None:
        return None
    return Volume(scan.label[None], scan.label_grid).onto(scan.grid, mode="label")[0]


def _tied(model: MGAug, scan: Scan) -> tuple[Tie, Grid]:
    image = MetaTensor(scan.image, torch.tensor(scan.grid.voxel_to_world)) if scan.has_geometry else scan.image
    index = model.fitted.find(scan.identities)
    tie = model.tie(image, group=scan.group) if index is None else model.member(index)
    placed = model.place(image, tie, trust_affine=scan.has_geometry)
    placed.confirm()
    return tie, placed.grid


def samples_of(model: MGAug, cohort: Cohort, task: Task, likelihoods: Sequence[Likelihood]) -> list[Sample]:
    options, samples = model.fitted.options, []
    for scan in cohort:
        tie, grid = _tied(model, scan)
        subject = subject_of(scan, options.channel, None, options.lesion_labels)
        subject = subject.transformed(grid.voxel_to_world @ scan.grid.world_to_voxel)
        observed = likelihoods[tie.group].observe([subject], torch.tensor(tie.pose[None]), model.blind_momenta(tie))
        samples.append(Sample(scan.image, _answer(scan, task), grid, tie, observed))
    shapes: set[Any] = {tuple(sample.image.shape) for sample in samples if sample.answer is not None}
    if not shapes:
        raise ValueError(f"No sample has a segmentation under {options.label_key!r}, so there is nothing to learn.")
    if len(shapes) > 1:
        raise ValueError(
            f"The labelled images must have one shape to be batched, not {sorted(shapes)}. Add "
            "ResizeWithPadOrCropd to transform=."
        )
    return samples
