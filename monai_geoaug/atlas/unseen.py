"""Register scans that were not in a fit to its templates."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas, Registration
from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.execution.tables import concatenate, rows_of
from monai_geoaug.geometry.images import file_name
from monai_geoaug.geometry.provenance import PlacementError, believed_grid
from monai_geoaug.io import Scan, as_scan
from monai_geoaug.registration.volume import RegistrationImage

type FirstGuess = Callable[[int, Sequence[RegistrationImage], Tensor], Tensor | None]
type _Found = dict[tuple[int, int], Registration]

_SHORTLIST = 3


def checked_scan(fit: FittedCohort, image: Any) -> Scan:
    """An image or a path as a scan, once it is known to have the dimensions, units and channels of the fitted ones."""
    scan, template = as_scan(image, file_name(image, "the image")), fit.atlases[0].template.grid
    if scan.grid.dims != template.dims:
        raise PlacementError(
            f"The model is {template.dims}D, but {scan.name}, of shape {tuple(scan.source.shape)}, is "
            f"{scan.grid.dims}D. Fit a model on {scan.grid.dims}D images."
        )
    if believed_grid(scan.source, template.dims, expected=template) is None and fit.in_mm:
        raise PlacementError(
            f"The model was fitted in millimetres, but {scan.name} has lost its affine: ToNumpyd, PersistentDataset "
            "and set_track_meta(False) drop it. Put GeodesicAlignd ahead of that step, and give an inferer its result "
            "as tie=."
        )
    channel, count = fit.options.channel, len(scan.image)
    if fit.channels not in (None, count) and (channel or (channel is None and count > 1)):
        raise PlacementError(
            f"The model was fitted on scans of {fit.channels} channel(s), but {scan.name} has {count}, so it is "
            "unclear which to register. Fit with channel=, on scans with the same channels as this one."
        )
    return scan


def register_to_best(
    atlases: Sequence[Atlas], scans: Sequence[RegistrationImage], choices: Sequence[Sequence[int]], guess: FirstGuess
) -> list[tuple[int, Registration]]:
    """Align each scan to the templates it may belong to, register it to the best few, and keep the best."""

    def each_template(stage: Callable[[int, list[int]], Registration], pairs: list[tuple[int, int]]) -> _Found:
        found: _Found = {}
        for group in sorted({group for _, group in pairs}):
            members = [n for n, own in pairs if own == group]
            batch = stage(group, members)
            found.update({(n, group): rows_of(batch, [at]) for at, n in enumerate(members)})
        return found

    def best(found: _Found, n: int, count: int) -> list[tuple[int, int]]:
        own = [(n, group) for group in choices[n] if (n, group) in found]
        if len(own) > count:
            own.sort(key=lambda pair: -atlases[pair[1]].likeness(scans[n], found[pair]))
        return own[:count]

    def match(group: int, members: list[int]) -> Registration:
        batch, poses = [scans[n] for n in members], concatenate([aligned[n, group] for n in members]).poses
        return atlases[group].match(batch, poses, guess(group, batch, poses))

    pairs = [(n, group) for n, groups in enumerate(choices) for group in groups]
    aligned = each_template(lambda group, members: atlases[group].align([scans[n] for n in members]), pairs)
    matched = each_template(match, [pair for n in range(len(scans)) for pair in best(aligned, n, _SHORTLIST)])
    chosen = (pair for n in range(len(scans)) for pair in best(matched, n, 1))
    return [(group, atlases[group].retried(scans[n], matched[n, group])) for n, group in chosen]
