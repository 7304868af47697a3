"""A picture of what a model does to scans."""

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.augment.sample import Item, Sample, as_batch
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io.files import check_not_inputs
from monai_geoaug.models import Model
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.loading import ModelLike, as_model
from monai_geoaug.placement.locate import Location
from monai_geoaug.report.cases import Case, listed, read_case, template_cases
from monai_geoaug.report.planes import plane_through
from monai_geoaug.report.slices import Shown, original, strip
lazy from monai_geoaug.report import sheet

_SAMPLES, _STEPS = 5, 7
_MOST_SAMPLES, _MOST_SCANS, _MOST_PANELS = 100, 100, 1000
_LONGEST_HEADING = 50


def preview(
    model: ModelLike,
    data: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    num_scans: int = 2,
    num_samples: int | None = None,
    sweep: bool = False,
    t_range: Sequence[float] | None = None,
    num_targets: int | None = None,
    plane: str | None = None,
    channel: int | None = None,
    window: Sequence[float] | None = None,
    label_affine: LabelAffine = None,
    seed: int = 0,
    device: Any = None,
    progress: bool = False,
) -> sheet.Sheet:
    """Draw deformed scans with their label outlines, above their deformed grids and Jacobian maps.

    Args:
        model: a model, the path of a saved one, a pretrained name, or None for ``RandomGeodesics()``.
        data: one scan, or anything that ``fit`` takes, without a dataset's transforms. By default, the templates.
        path: where to save the picture too, as .png, .jpg, .pdf or .svg.
        num_scans: how many of the first scans to show, at most 100.
        num_samples: how many deformations of each: 5 beside the original, or 7 steps of a sweep. At most 100, and
            1,000 in all.
        sweep: follow one geodesic in even steps of t, rather than draw afresh for each column.
        t_range: as for the transforms. A sweep's default is the model's, widened to take in 0.
        num_targets: as for the transforms.
        plane: ``"axial"``, ``"coronal"`` or ``"sagittal"``. By default, that of thick slices, or else axial.
        channel: which channel to show. By default, the one that was registered, or a colour picture's colours.
        window: the intensities shown as black and as white. By default, nearly the slice's whole range.
        label_affine: as for ``fit``.
        seed: picks the deformations.
        device: where to register scans that were not in the fit.
        progress: show a progress bar.

    Returns:
        A matplotlib figure, which a notebook displays.

    Raises:
        ValueError: a count or the picture's format is out of range, or a scan cannot be read.
        PlacementError: a scan does not register.

    Example::

        preview(model, train_files)
    """

    count = (_STEPS if sweep else _SAMPLES) if num_samples is None else num_samples
    if not all(isinstance(number, Integral) and number >= 1 for number in (num_scans, count)):
        raise ValueError(f"num_scans and num_samples must be whole numbers, at least 1, not {num_scans} and {count}.")
    if count > _MOST_SAMPLES:
        raise ValueError(f"num_samples is {count:,}, and a picture has room for {_MOST_SAMPLES} deformations a scan.")
    if window is not None and not (len(window) == 2 and -np.inf < window[0] < window[1] < np.inf):
        raise ValueError(f"window must be a rising pair of intensities, such as (-160, 240), not {window!r}.")
    if path is not None:
        sheet.format_of(path)
    model, rng = as_model(model), np.random.RandomState(seed)
    Augmenter(model=model, t_range=t_range, num_targets=num_targets, label_affine=label_affine)
    if channel is None and data is not None and isinstance(model, FittedModel):
        channel = model.fitted.options.channel
    entries = [] if data is None else listed(data, model)
    sources: Sequence[Any] = (entries or template_cases(model))[:num_scans]
    if len(sources) > _MOST_SCANS or len(sources) * count > _MOST_PANELS:
        raise ValueError(
            f"A picture has room for {_MOST_SCANS} scans and {_MOST_PANELS} deformations in all, not {len(sources):,} "
            f"scans with {count} each. Lower num_scans or num_samples."
        )
    if path is not None:
        check_not_inputs([path], (own for entry in entries for own in entry.paths))
    strips = []
    for n, source in enumerate(tqdm(sources, desc="Drawing", unit="scan", disable=not progress)):
        case = source if data is None else read_case(source, model, f"Scan {n}", device, label_affine)
        shown = (swept if sweep else sampled)(model, case, rng, count, t_range, num_targets)
        page = plane_through(case.scan, case.layout, plane)
        strips.append(strip(heading_of(case.scan.name), case.scan, shown, page, channel, window))
    figure = sheet.draw(strips)
    if path is not None:
        figure.write(path)
    return figure


def heading_of(name: str) -> str:
    """The end of a path, which is the part that tells scans apart."""
    short = "/".join(Path(name).parts[-2:]).removeprefix("images/").removeprefix("imagesTr/")
    return short if len(short) <= _LONGEST_HEADING else "\N{HORIZONTAL ELLIPSIS}" + short[1 - _LONGEST_HEADING :]


def sampled(
    model: Model,
    case: Case,
    rng: np.random.RandomState,
    count: int,
    t_range: Sequence[float] | None = None,
    num_targets: int | None = None,
) -> Iterator[Shown]:
    """The scan, and then independent draws."""
    yield original(case.scan)
    for _ in range(count):
        yield _at(model, case, rng, t_range, num_targets)


def swept(
    model: Model,
    case: Case,
    rng: np.random.RandomState,
    count: int,
    t_range: Sequence[float] | None = None,
    num_targets: int | None = None,
) -> Iterator[Shown]:
    """Even steps along one geodesic: the same random state picks the same target at every t."""
    low, high = (min(model.t_range[0], 0), max(model.t_range[1], 0)) if t_range is None else t_range
    seed = rng.randint(2**31)
    for t in np.linspace(low, high, count).round(9).tolist():
        yield _at(model, case, np.random.RandomState(seed), (t, t), num_targets) if t else original(case.scan)


def _at(
    model: Model, case: Case, rng: np.random.RandomState, t_range: Sequence[float] | None, num_targets: int | None
) -> Shown:
    augmenter, scan = Augmenter(model=model, t_range=t_range, num_targets=num_targets), case.scan
    items: dict[Hashable, Item] = {"image": Item(scan.image)}
    items |= {} if scan.label is None else {"label": Item(scan.label[None], "label")}
    grids = dict(zip(items, (scan.grid, scan.label_grid or scan.grid), strict=False))
    draw = augmenter.draw(Sample(items, grids, Location(case.tie, scan.grid)), rng)
    (outcome,) = augmenter.integrate([draw], rng)
    warped = augmenter.apply(as_batch(items), [augmenter.warps(grids, outcome.deformation)])
    label = warped["label"][0, 0] if "label" in warped else None
    caption = f"t = {draw.path.t:.2f}{', shortened' * outcome.shortened}".replace("-", "\N{MINUS SIGN}")
    return Shown(caption, replace(scan, image=warped["image"][0], label=label), outcome.deformation)
