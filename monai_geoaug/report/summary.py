"""What a model holds and how far it moves anatomy, in words."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.atlas.recognition import row_in
from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.integration import integrate
from monai_geoaug.augment.sample import Sample
from monai_geoaug.geometry import Grid
from monai_geoaug.io import Cohort
from monai_geoaug.models import GeodesicSubspace, Model, RandomGeodesics, ShapeStatistics
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.models.mgaug import MGAug
from monai_geoaug.placement.locate import Location
from monai_geoaug.placement.tie import Tie
from monai_geoaug.report.cases import listed, template_cases

_DRAWS = 32
_POINTS = 16  # Along each axis of the anatomy's box, at which a draw is measured.
_WIDTH = 100

type Rows = Iterator[tuple[str, str]]


def summarise(model: ModelLike, data: Any = None) -> str:
    """Describe a model: its cohort, its displacements, and each scan's registration, with outliers flagged.

    Args:
        model: a model, the path of a saved one, a pretrained name, or None for ``RandomGeodesics()``.
        data: the scans that it was fitted on, in any order, to name them by. A model holds no names.
    """
    model = as_model(model)
    sections = [_aligned(_facts(model))]
    if isinstance(model, ShapeStatistics) and model.card:
        sections.append(_aligned((key.replace("_", " ").capitalize(), text) for key, text in model.card.items()))
    if isinstance(model, FittedModel):
        sections.append(_aligned(_displacements(model)))
        if len(model):
            sections.append(_scans(model, data))
    return "\n\n".join(sections)


def _aligned(rows: Rows) -> str:
    lines = (
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"{name:<14}  ",
            subsequent_indent=" " * 16,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, text in rows
    )
    return "\n".join(lines)


def _unit(fit: FittedCohort) -> str:
    return "mm" if fit.in_mm else "pixels"


def _facts(model: Model) -> Rows:
    strategy = f", {model.strategy} strategy" if isinstance(model, GeodesicSubspace) else ""
    yield "Model", f"{type(model).__name__}{strategy}, {f'{model.dims}D' if model.dims else '2D or 3D'}"
    yield "Fingerprint", model.fingerprint
    yield "Default t", " to ".join(f"{t:g}" for t in sorted(set(model.t_range)))
    if isinstance(model, RandomGeodesics):
        yield "Cohort", "none: it needs no fit"
        yield "Displacement", f"{model.magnitude:.1%} of a scan's size at t = 1 (root mean square)"
    if not isinstance(model, FittedModel):
        return
    fit = model.fitted
    if isinstance(model, ShapeStatistics):
        yield "Cohort", f"{model.cohort_size} scans, none of which is held"
        yield "Components", str(model.components)
    else:
        labelled, targets = int(fit.scans.has_labels.sum()), int(fit.scans.targets.sum())
        yield "Cohort", f"{len(model)} scans, {labelled} labelled, {targets} used as targets"
    if model.class_key:
        yield "Classes", ", ".join(map(str, fit.groups))
    if isinstance(model, MGAug):
        modes = model.num_modes
        yield (
            "Modes",
            ", ".join(f"{n} in class {name}" for name, n in modes.items()) if isinstance(modes, dict) else str(modes),
        )
    grid = fit.atlases[0].template.grid
    shape, extent = (" x ".join(f"{n:.0f}" for n in sides) for sides in (grid.shape, grid.extent))
    yield "Template", f"{shape} voxels, over {extent} {_unit(fit)}"
    yield "Similarity", fit.options.settings.similarity


def _displacements(model: FittedModel) -> Rows:
    """Measure seeded draws for the model's own scans, or for its templates if it holds none."""
    fit, rng, augmenter = model.fitted, np.random.RandomState(0), Augmenter(model=model)
    if len(model):
        ties = [model.member(n) for n in rng.permutation(np.concatenate(fit.targets))[:_DRAWS].tolist()]
    else:
        ties = [case.tie for case in template_cases(model)]
    ties = [ties[n % len(ties)] for n in range(_DRAWS)]
    outcomes = integrate([augmenter.draw(Sample({}, {}, Location(tie, tie.view)), rng) for tie in ties])
    measured = [outcome.deformation.onto(_anatomy(fit, tie)) for outcome, tie in zip(outcomes, ties, strict=True)]
    lengths = [deformation.displacement().norm(dim=0).numpy() for deformation in measured]
    growths = [1 / deformation.jacobian_determinant().numpy() for deformation in measured]
    shortened = sum(outcome.shortened for outcome in outcomes)
    mean, high, most = np.mean(lengths), np.quantile(lengths, 0.95), np.max(lengths)
    yield "Draws", f"{_DRAWS} at the default t, of which {shortened} had to be shortened so as not to fold"
    yield "Displacement", f"mean {mean:.1f}, 95th percentile {high:.1f}, largest {most:.1f} {_unit(fit)}"
    yield (
        "Volume change" if model.dims == 3 else "Area change",
        "x{:.2f} to x{:.2f} (1st to 99th percentile)".format(*np.quantile(growths, [0.01, 0.99])),
    )


def _anatomy(fit: FittedCohort, tie: Tie) -> Grid:
    return fit.atlases[tie.group].space.lattice.resized((_POINTS,) * tie.view.dims).transformed(tie.pose)


def _scans(model: FittedModel, data: Any) -> str:
    fit = model.fitted
    outliers = {row for group in range(len(fit.groups)) for row in fit.outliers(group)}
    names, strangers = ({}, []) if data is None else _names(model, data)
    columns = {
        "scan": [str(row) for row in range(len(model))],
        "score": [f"{score:.2f}" for score in fit.scans.scores.tolist()],
        f"shape ({_unit(fit)})": [f"{_distance(fit, row):.1f}" for row in range(len(model))],
        "size": [f"x{abs(np.linalg.det(pose)) ** (1 / model.dims):.2f}" for pose in fit.scans.poses.numpy()],
        "class": [fit.groups[group] or "" for group in fit.scans.groups.tolist()],
        "flag": ["OUTLIER" if row in outliers else "" for row in range(len(model))],
        "file": [names.get(row, "") for row in range(len(model))],
    }
    notes = [
        "score: likeness to the template once registered, at most 1. shape: mean distance from the template's",
        "shape, beyond an affine. size: length relative to the template.",
        f"{len(outliers)} outlier(s), never used as targets. Check their anatomy and affine."
        if outliers
        else "No outliers.",
    ]
    if data is None:
        notes.append("A model holds no names: pass the data too, to see which file is which.")
    if strangers:
        notes.append(f"{len(strangers)} of the given scans, such as {strangers[0]}, were not in the fit.")
    return "\n".join([*_table({name: cells for name, cells in columns.items() if any(cells)}), "", *notes])


def _distance(fit: FittedCohort, row: int) -> float:
    """The mean length of the initial velocity, which a geodesic follows for unit time."""
    space = fit.atlases[int(fit.scans.groups[row])].space
    return float(space.velocity(fit.scans.momenta[row : row + 1]).norm(dim=1).mean()) * space.size


def _names(model: FittedModel, data: Any) -> tuple[dict[int, str], list[str]]:
    """The name of each row that is among ``data``, and the names that have no row."""
    entries = [{"image": entry.image, "id": entry.scan_id} for entry in listed(data, model)]
    cohort = Cohort(entries, id_key="id" if all(entry["id"] is not None for entry in entries) else None)
    found = [(row_in(model.fitted, cohort, n), cohort.name(n)) for n in range(len(cohort))]
    return {row: name for row, name in found if row is not None}, [name for row, name in found if row is None]


def _table(columns: dict[str, Sequence[str]]) -> list[str]:
    padded = []
    for name, cells in columns.items():
        width, pad = max(map(len, [name, *cells])), str.ljust if name in ("class", "flag", "file") else str.rjust
        padded.append([pad(cell, width) for cell in [name, *cells]])
    return ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
