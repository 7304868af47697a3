"""Estimate a template that is biased to no scan of its cohort."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas, Registration
from monai_geoaug.execution.executor import Executor
from monai_geoaug.execution.tables import concatenate
from monai_geoaug.geometry import Grid, ShapeSpace, affine
from monai_geoaug.geometry.grid import about, homogeneous, nearest_orthogonal, transform_points
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.turns import angle_of
from monai_geoaug.registration.volume import RegistrationImage, Volume

_MOST_VOXELS = {2: 128, 3: 64}  # Across the anatomy.
_MOST_CELLS = 28
_VOXELS_PER_CELL = 3.0
_ROUNDS = 2
_TRIED = 8
_ALIKE = np.radians(45)
_POOR_REFERENCE = 0.4


def downsample_for_template(scan: RegistrationImage) -> RegistrationImage:
    """A scan with no more detail than a template can hold, and without labels."""
    scan = scan.trimmed()
    spacing = scan.anatomy.size / _MOST_VOXELS[scan.grid.dims]
    return _uncached(RegistrationImage(scan.image.downsample(spacing), scan.mask and scan.mask.downsample(spacing)))


def _uncached(scan: RegistrationImage) -> RegistrationImage:
    """The scan, sharing only its voxels. Coarser versions made of it go when it goes, and do not pile up."""
    return replace(
        scan, image=Volume(scan.image.values, scan.grid), mask=scan.mask and Volume(scan.mask.values, scan.grid)
    )


def _upright(low: np.ndarray, high: np.ndarray, spacing: float) -> Grid:
    """The template's grid over a box whose sides run along the world's axes."""
    box = Grid.box((low + high) / 2, np.diag(high - low), [1] * len(low))
    return box.respaced(max(spacing, box.size / _MOST_VOXELS[box.dims]), least=4)


def _bounds(scan: RegistrationImage, pose: np.ndarray) -> np.ndarray:
    """The low and high world coordinates of a scan's anatomy, with its pose undone."""
    box = scan.anatomy.transformed(np.linalg.inv(pose))
    # Halfway between the box around a tilted one and that box set upright, to leave out its empty corners.
    reach = (np.abs(box.edges).sum(1) + np.linalg.norm(box.edges, axis=1)) / 4
    return np.stack([box.centre - reach, box.centre + reach])


def _spacing(scans: Sequence[RegistrationImage]) -> float:
    return float(np.median([np.prod(scan.grid.spacing) ** (1 / scan.grid.dims) for scan in scans]))


def _average(
    scans: Sequence[RegistrationImage], poses: Tensor, grid: Grid, pulls: Iterable[LatticeMap] | None = None
) -> RegistrationImage:
    """The mean of the scans that have each voxel in view. It is trusted as far as enough of them do."""
    total = coverage = torch.zeros(grid.shape, dtype=torch.float32, device=scans[0].image.values.device)
    maps = iter(pulls or ())
    for scan, pose in zip(scans, poses.numpy(), strict=True):
        values, weight = scan.resample(grid, next(maps)) if pulls else scan.resample(grid.transformed(pose))
        total, coverage = total + values * (weight + 1e-3), coverage + weight + 1e-3
    return RegistrationImage(
        Volume((total / coverage)[None], grid), Volume((coverage / (len(scans) / 4)).clamp(max=1)[None], grid)
    )


def atlas_of(template: RegistrationImage, settings: RegistrationSettings) -> Atlas:
    grid = template.grid
    cell = max(_VOXELS_PER_CELL * grid.spacing.mean(), grid.size / _MOST_CELLS)
    return Atlas(template, ShapeSpace(grid, settings.metric, grid.size).with_cell(cell), settings)


def atlas_around(scan: RegistrationImage, settings: RegistrationSettings) -> Atlas:
    """The atlas whose template is this one scan."""
    pose = np.eye(scan.grid.dims + 1)
    low, high = _bounds(scan, pose)
    template = _average([scan], torch.from_numpy(pose[None]), _upright(low, high, _spacing([scan])))
    return atlas_of(template, settings)


def _align_all(atlas: Atlas, scans: Sequence[RegistrationImage], executor: Executor) -> Registration:
    def task(at: Sequence[int]) -> Registration:
        return executor.cached(Registration, Atlas.align, atlas, [_uncached(scans[n]) for n in at])

    return executor.table("Aligning", task, len(scans), atlas.batch)


def _first_alignment(
    scans: Sequence[RegistrationImage], settings: RegistrationSettings, executor: Executor
) -> Registration:
    """All scans aligned to one that covers much of the anatomy, or to another if a few others match that poorly."""
    by_size, tried = np.argsort([scan.anatomy.size for scan in scans], kind="stable"), []
    for reference in dict.fromkeys(by_size[np.rint(np.array([0.75, 0.5, 0.25]) * (len(scans) - 1)).astype(int)]):
        atlas = atlas_around(scans[reference], settings)
        found = _align_all(atlas, scans[:_TRIED], executor)
        others = found.scores.numpy()[np.arange(len(found.scores)) != reference]
        tried.append((float(np.median(others)), atlas, found))
        if tried[-1][0] > _POOR_REFERENCE:
            break
    _, atlas, found = max(tried, key=lambda attempt: attempt[0])
    return concatenate([found, _align_all(atlas, scans[_TRIED:], executor)]) if len(scans) > _TRIED else found


def _centred(poses: Tensor, centre: np.ndarray) -> Tensor:
    """The poses from the frame in which the cohort's mean size and tilt are the identity.

    Angles all round the circle have no mean, so the frame lies as most scans do, and the others count by size alone.
    """
    matrices = poses.numpy()
    turns = [homogeneous(nearest_orthogonal(pose[:-1, :-1])) for pose in matrices]
    near = np.array([[angle_of(one.T @ other) < _ALIKE for other in turns] for one in turns])
    usual = int(near.sum(1).argmax())
    own = [turns[usual] if close else turn for turn, close in zip(turns, near[usual], strict=True)]
    mean = np.mean([affine.log((turn.T @ pose)[:-1, :-1]) for turn, pose in zip(own, matrices, strict=True)], 0)
    return poses @ torch.from_numpy(about(affine.exp(-mean) @ turns[usual][:-1, :-1].T, centre))


def build_atlas(scans: Sequence[RegistrationImage], settings: RegistrationSettings, executor: Executor) -> Atlas:
    """Average the scans, register them to that, average again in their mean shape, and so on."""
    found = _first_alignment(scans, settings, executor)
    fitting = np.flatnonzero((found.scores >= 0.5 * found.scores.median()).numpy())
    fitting = fitting if len(fitting) else np.arange(len(scans))
    scans, poses = [scans[n] for n in fitting.tolist()], found.poses[fitting]
    centre = transform_points(np.linalg.inv(poses[0].numpy()), scans[0].anatomy.centre)
    poses = _centred(poses, centre)
    bounds = np.stack([_bounds(scan, pose) for scan, pose in zip(scans, poses.numpy(), strict=True)])
    grid = _upright(np.quantile(bounds[:, 0], 0.25, 0), np.quantile(bounds[:, 1], 0.75, 0), _spacing(scans))
    atlas = atlas_of(_average(scans, poses, grid), settings)
    for done in range(_ROUNDS):
        atlas, poses = _sharpened(atlas, scans, poses, executor, f"Template {done + 1}/{_ROUNDS}")
    return atlas


def _refined(atlas: Atlas, scans: Sequence[RegistrationImage], poses: Tensor) -> Registration:
    coarse = slice(max(len(atlas.levels) - 1, 1))
    return atlas.match(scans, atlas.align(scans, poses).poses, part=coarse)


def _sharpened(
    atlas: Atlas, scans: Sequence[RegistrationImage], poses: Tensor, executor: Executor, title: str
) -> tuple[Atlas, Tensor]:
    def task(at: Sequence[int]) -> Registration:
        return executor.cached(Registration, _refined, atlas, [_uncached(scans[n]) for n in at], poses[list(at)])

    found, grid = executor.table(title, task, len(scans), atlas.batch), atlas.template.grid
    poses, momenta = _centred(found.poses, grid.centre), found.momenta - found.momenta.mean(0)
    pulls = (atlas.onto_template(pose, momentum) for pose, momentum in zip(poses, momenta, strict=True))
    return replace(atlas, template=_average(scans, poses, grid, pulls)), poses


def with_labels(atlas: Atlas, labels: Iterable[tuple[Volume, Tensor, Tensor]]) -> Atlas:
    """The atlas with the labels on which its scans agree, given each one's labels, pose and momentum.

    What lies somewhere else in every patient, as a tumour does, wins no vote and so guides no registration.
    """
    grid, votes = atlas.template.grid, []
    for n, (label, pose, momentum) in enumerate(labels):
        classes, in_view = label.resample(grid, atlas.onto_template(pose, momentum), "label")
        votes.append(torch.where(in_view & (classes[0] >= 0), classes[0], -1 - n))
    # Plane by plane, since counting takes several times the memory of the votes.
    winner = torch.stack([_agreed(torch.stack(planes)) for planes in zip(*votes, strict=True)])
    return replace(atlas, template=replace(atlas.template, label=Volume(winner[None], grid)))


def _agreed(votes: Tensor) -> Tensor:
    """The commonest of (voters, ...) classes where at least two chose it, or else the background."""
    winner = votes.mode(0).values
    return winner * ((winner > 0) & ((votes == winner).sum(0) > 1))
