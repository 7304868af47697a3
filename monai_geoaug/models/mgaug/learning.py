"""From a registered cohort to one trained network a template."""

from collections.abc import Sequence

import numpy as np

from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.atlas.fitting import CohortFitter
from monai_geoaug.models.mgaug.likelihood import Likelihood, Observations
from monai_geoaug.models.mgaug.network import Network
from monai_geoaug.models.mgaug.settings import TrainingSettings
from monai_geoaug.models.mgaug.shapes import displacement_scales
from monai_geoaug.models.mgaug.start import warm_start
from monai_geoaug.models.mgaug.training import train


def learn(
    fitter: CohortFitter, fit: FittedCohort, group: int, num_modes: int | None, settings: TrainingSettings
) -> Network:
    """The network of one template's scans. It sees nothing of their labels, so its draws are blind."""
    rows, name = fit.targets[group].tolist(), fit.groups[group]
    if num_modes is not None and num_modes > len(rows):
        raise ValueError(
            f"num_modes={num_modes} needs as many scans, but there are {len(rows)}"
            f"{f' of class {name!r}' if name else ''} to learn from. Ask for fewer modes, or for 'auto'."
        )
    atlas = fit.atlases[group].to(fitter.device or "cpu")
    likelihood = Likelihood(atlas)

    def task(at: Sequence[int]) -> Observations:
        members = [rows[n] for n in at]
        images = [fitter.prepared(fitter.scan(n)) for n in members]
        scans = likelihood.observe(images, fit.poses(blind=True)[members], fit.momenta(blind=True)[members])
        return Observations(*(values.cpu() for values in (*scans[:3], likelihood.forces(scans))))

    scans, seed = fitter.executor.table("Encoding", task, len(rows), atlas.batch), [fit.options.seed, group]
    shapes, rng = scans.shapes, np.random.default_rng(seed)
    assert scans.forces is not None
    start = warm_start(shapes, scans.forces, displacement_scales(atlas.space), num_modes, settings, rng)
    network = train(start, likelihood, scans._replace(forces=None), settings, seed, fitter.executor)
    # Sigma of equation 8: what x leaves unexplained, wave by wave. Without it draws would vary less than the cohort.
    explained = network.decode(network.posterior(network.coordinates(shapes))[0].mean)
    network.residual.copy_((shapes - explained).square().mean(0).sqrt())
    return network
