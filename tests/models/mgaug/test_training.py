import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.mgaug_modes import cohort
from monai_geoaug import MGAug, TrainingSettings, load_model
from monai_geoaug.io import as_scan
from monai_geoaug.models.mgaug import training
from monai_geoaug.models.mgaug.elbo import Loss
from monai_geoaug.models.mgaug.likelihood import Likelihood
from monai_geoaug.registration.preparation import registration_image

pytestmark = pytest.mark.slow

RANK = """
import os, sys
import torch.distributed
from benchmarks.mgaug_modes import cohort
from monai_geoaug import MGAug, TrainingSettings

folder, rank = sys.argv[1], os.environ["RANK"]
images, training = cohort(0, (3, 3, 3)).images, TrainingSettings(steps=60, batch_size=5)
torch.distributed.init_process_group("gloo")
# The second time only the first rank has a checkpoint to read.
for name in ("fresh", "resumed"):
    cache = f"{folder}/cache" if rank == "0" else f"{folder}/{name}"
    MGAug.fit(images, num_modes=3, training=training, cache_dir=cache, progress=False).save(f"{folder}/{name}{rank}.st")
torch.distributed.destroy_process_group()
"""


def test_training_on_the_images_lowers_the_loss(three_modes, planted):
    fit, start = three_modes.fitted, MGAug.fit(planted.images, training=TrainingSettings(steps=0), progress=False)
    likelihood, subjects = Likelihood(fit.atlases[0]), [registration_image(as_scan(image)) for image in planted.images]
    scans = likelihood.observe(subjects, fit.scans.poses, fit.momenta(blind=True))
    losses = [Loss(model.networks[0], likelihood, 0.02, 2) for model in (start, three_modes)]
    normal = torch.from_numpy(np.random.default_rng(0).standard_normal((len(subjects), losses[0].normals))).float()
    before, after = (loss(scans, normal).mean() for loss in losses)
    assert after < before - 0.5
    for name, parameter in three_modes.networks[0].named_parameters():
        assert not parameter.requires_grad
        assert (parameter - start.networks[0].get_parameter(name)).abs().max() > 1e-3, name


def test_an_interrupted_fit_resumes_and_gives_the_same_model(planted, tmp_path, monkeypatch):
    def fit(cache_dir, **changes):
        settings = TrainingSettings(**{"steps": 12, **changes})
        return MGAug.fit(planted.images[:6], training=settings, cache_dir=cache_dir, progress=False)

    def counted(run, number):
        if number == stop:
            raise KeyboardInterrupt
        taken.append(number)
        return step(run, number)

    whole, step, taken, stop = fit(None), training._Run.step, [], 7
    monkeypatch.setattr(training, "_CHECKPOINT_STEPS", 5)
    monkeypatch.setattr(training._Run, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path)
    taken, stop = [], None
    assert fit(tmp_path).fingerprint == whole.fingerprint
    assert taken == list(range(5, 12))
    taken = []
    fit(tmp_path, learning_rate=2e-3)
    assert taken == list(range(12))


def test_divergence_names_the_learning_rate(planted):
    with pytest.raises(FloatingPointError, match="learning_rate"):
        MGAug.fit(planted.images[:6], training=TrainingSettings(steps=5, learning_rate=100), progress=False)


def test_two_ranks_train_the_model_that_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, str(tmp_path)],
            cwd=Path(__file__).parents[3],
            env={
                **os.environ,
                **shared,
                "RANK": str(rank),
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            },
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    models = [load_model(path) for path in sorted(tmp_path.glob("*.st"))]
    assert len(models) == 4
    assert len({model.fingerprint for model in models}) == 1
    images = cohort(0, (3, 3, 3)).images
    start, one = (
        MGAug.fit(images, num_modes=3, training=TrainingSettings(steps=steps, batch_size=5), progress=False)
        for steps in (0, 60)
    )
    start, one, two = (model.networks[0].draw(np.random.RandomState(0), 50) for model in (start, one, models[0]))
    assert (two - one).norm() < 0.05 * (start - one).norm()
