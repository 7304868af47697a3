"""The pairwise strategy's registrations: from one scan straight to each of a few partners."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas, in_frame
from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.atlas.fitting import CohortFitter
from monai_geoaug.geometry import affine
from monai_geoaug.registration.lddmm import match
from monai_geoaug.registration.volume import RegistrationImage

_MOST_PARTNERS = 10


class Partners(NamedTuple):
    """(scans, slots, ...): the momenta to each scan's partners, and the logarithms of their poses or else NaN."""

    momenta: Tensor
    logs: Tensor


def slots(fit: FittedCohort) -> int:
    """How many partners each tie has room for."""
    return min(_MOST_PARTNERS, max(map(len, fit.targets)))


def choose(candidates: Sequence[int] | np.ndarray, count: int, seed: Sequence[int]) -> list[int]:
    return np.random.default_rng(seed).permutation(candidates)[:count].tolist()


def _towards(
    atlas: Atlas, scan: RegistrationImage, pose: Tensor, partner: RegistrationImage, partner_pose: Tensor
) -> Partners:
    moving, fixed = in_frame([scan, partner], torch.stack([pose, partner_pose]))
    log = torch.from_numpy(affine.shape_log(partner_pose.numpy()))
    return Partners(match(moving, [fixed], atlas.levels, atlas.settings).cpu(), log)


def momenta_towards(
    fitter: CohortFitter,
    atlas: Atlas,
    scan: RegistrationImage,
    pose: Tensor,
    partners: Iterable[tuple[RegistrationImage, Tensor]],
    count: int,
) -> Partners:
    """One scan's row, with ``count`` slots, from partners with their poses."""
    dims = atlas.space.lattice.dims
    momenta = torch.zeros(count, *atlas.space.momentum_shape, dtype=torch.float32)
    logs = torch.full((count, dims, dims), torch.nan, dtype=torch.float32)
    for n, (partner, partner_pose) in enumerate(partners):
        momenta[n], logs[n] = fitter.executor.cached(Partners, _towards, atlas, scan, pose, partner, partner_pose)
    return Partners(momenta[None], logs[None])


def paired(fitter: CohortFitter, fit: FittedCohort) -> FittedCohort:
    """The fit with each scan's momenta to its partners, in place of its maps through the template."""
    poses, groups = fit.scans.poses, fit.scans.groups.tolist()

    def subject(index: int) -> RegistrationImage:
        return fitter.prepared(fitter.scan(index), labels=True)

    def task(at: Sequence[int]) -> Partners:
        (index,) = at
        candidates = fit.targets[groups[index]]
        chosen = choose(candidates[candidates != index], slots(fit), [fit.options.seed, index])
        partners = ((subject(n), poses[n]) for n in chosen)
        return momenta_towards(fitter, fit.atlases[groups[index]], subject(index), poses[index], partners, slots(fit))

    pairs = fitter.executor.table("Registering pairs", task, len(groups), 1)
    return replace(fit, scans=fit.scans._replace(maps=None, pair_momenta=pairs.momenta, pair_partners=pairs.logs))
