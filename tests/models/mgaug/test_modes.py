import numpy as np
import pytest
import torch

from benchmarks.mgaug_modes import adjusted_rand_index, cohort, coverage
from monai_geoaug import MGAug, load_model
from monai_geoaug.models.mgaug.mixture import choose_count
from monai_geoaug.models.mgaug.shapes import displacement_scales, packed

pytestmark = pytest.mark.slow


def test_auto_finds_the_planted_modes(three_modes, planted):
    assert three_modes.num_modes == 3
    assert adjusted_rand_index(three_modes.modes, planted.modes) >= 0.9


def test_the_rand_index_is_adjusted():
    assert adjusted_rand_index(np.array([0, 0, 1, 1]), np.array([1, 1, 0, 0])) == 1
    assert adjusted_rand_index(np.array([0, 0, 1, 2]), np.array([0, 0, 1, 1])) == pytest.approx(4 / 7)


def test_prior_draws_cover_the_modes_and_avoid_the_gaps(three_modes, planted):
    found, single = coverage(three_modes, planted), MGAug.fit(planted.images, num_modes=1, progress=False)
    assert found.shares.min() > 0.25
    assert found.between < 0.05
    assert 0.8 < found.spread < 1.2
    assert coverage(single, planted).between > 0.3


def test_prior_draws_are_as_large_and_as_varied_as_the_cohort(three_modes):
    fit = three_modes.fitted
    lever = displacement_scales(fit.atlases[0].space)
    real = packed(fit.momenta(blind=True), fit.pose_logs(blind=True)) * lever
    drawn = three_modes.networks[0].draw(np.random.RandomState(0), 2000) * lever
    assert drawn.norm(dim=1).mean() / real.norm(dim=1).mean() == pytest.approx(1, abs=0.15)
    # Any later component is the noise of registration, at a twentieth of the first.
    torch.testing.assert_close(*(torch.linalg.svdvals(s.T.cov())[:5].sqrt() for s in (drawn, real)), rtol=0.3, atol=0)


@pytest.mark.parametrize("sizes", [(60,), (45, 15), (20,) * 5])
def test_held_out_likelihood_counts_clusters(sizes):
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.normal(size=(n, 6)) + 12 * np.eye(6)[k] for k, n in enumerate(sizes)])
    assert choose_count(points, 10, rng) == len(sizes)


def test_an_unseen_scan_gets_its_mode(three_modes, planted):
    for image, mode in zip(*cohort(1, (2, 2, 2)), strict=True):
        assert three_modes.mode_of(image) == three_modes.modes[planted.modes == mode][0]
    assert three_modes.mode_of(planted.images[7]) == three_modes.modes[7]


def test_one_mode_can_be_drawn_from_and_saved(three_modes, planted, tmp_path):
    for mode in range(3):
        three_modes.only_mode(mode).save(tmp_path / "one.safetensors")
        shares = coverage(load_model(tmp_path / "one.safetensors"), planted, 60).shares
        assert shares[planted.modes[three_modes.modes == mode][0]] == 1
    with pytest.raises(ValueError, match="no mode 3"):
        three_modes.only_mode(3)


def test_posterior_draws_stay_near_the_scan(three_modes, planted):
    image, rng = planted.images[0], np.random.RandomState(0)
    near, far = (
        torch.stack([model.sample(image, rng).displacement() for _ in range(20)])
        for model in (three_modes.posterior(), three_modes)
    )
    assert 0 < near.std(0).mean() < near.abs().mean() * 2 < far.abs().mean() / 2


def test_a_class_is_deformed_by_its_own_variation(by_class, planted):
    assert by_class.num_modes == {"0": 1, "1": 2}
    for mode, allowed in ((0, [0]), (1, [1, 2])):
        images = [image for image, own in zip(*planted, strict=True) if own == mode]
        assert np.flatnonzero(coverage(by_class, planted, 100, images).shares).tolist() == allowed
    assert by_class.only_mode({1: 1}).recipe.only == [None, 1]


def test_an_unseen_scan_finds_its_template_without_its_class(planted, quick):
    looks = {"plain": lambda image: image, "folded": lambda image: (image - 0.45).abs() + 0.3 * image}
    data = [{"image": look(image), "kind": name} for name, look in looks.items() for image in planted.images[:5]]
    model = MGAug.fit(data, class_key="kind", **quick)
    for name, look in looks.items():
        assert {model.fitted.groups[model.tie(look(image)).group] for image in planted.images[5:8]} == {name}
