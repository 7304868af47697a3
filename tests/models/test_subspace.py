import pickle
import shutil

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from monai_geoaug import GeodesicSubspace, PlacementError, load_model
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.registration.label_loss import dice

pytestmark = pytest.mark.slow


def overlap_with(model, deformation, source, target):
    """Dice against a target's labels, leaving out the offset between the two scanners' tables."""
    centre = model.fitted.atlases[0].space.lattice.centre
    offset = transform_points(model.tie(source["image"]).pose, centre) - transform_points(
        model.tie(target["image"]).pose, centre
    )
    onto = Grid.of(target["label"]).transformed(homogeneous(np.eye(len(centre)), offset))
    found, truth = (
        deformation.onto(onto)(source["label"], "label").as_tensor().long(),
        target["label"].as_tensor().long(),
    )
    return float(dice(found, truth, truth.unique()[1:]).mean())


@pytest.mark.parametrize("strategy", ["atlas", "pairwise"])
def test_t_of_one_reaches_the_target_and_other_values_lie_along_the_way(load, files_2d, strategy):
    model = GeodesicSubspace.fit(files_2d[:2], strategy=strategy, progress=False)
    source, target = load(files_2d[0]), load(files_2d[1])
    draws = (model.sample(source["image"], np.random.RandomState(0), t_range=(t, t)) for t in (-1, 0, 0.5, 1, 2))
    away, start, halfway, reached, beyond = (overlap_with(model, draw, source, target) for draw in draws)
    assert away < start < halfway < reached > beyond
    assert reached > 0.92


def test_real_shapes_are_reached(hippocampus_model, real_files, load):
    source, target = map(load, real_files("hippocampus")[2:6:3])
    deformation = hippocampus_model.towards(source["image"], target["image"])
    assert overlap_with(hippocampus_model, deformation, source, target) > 0.78


def test_a_small_t_is_a_small_deformation(model, load, files):
    image, lengths = load(files[0])["image"], []
    for t in (0.001, 1):
        lengths.append(model.sample(image, np.random.RandomState(0), t_range=(t, t)).displacement().norm(dim=0).max())
    assert lengths[0] < 0.02 < 3 < lengths[1]


def test_the_template_has_the_cohorts_mean_size_and_shape(model):
    momenta = model.fitted.momenta(blind=True)
    assert (
        np.abs(model.fitted.pose_logs(blind=True).mean(0)).max() < 0.5 * model.fitted.pose_logs(blind=True).std(0).max()
    )
    assert momenta.mean(0).norm() < 0.5 * momenta.flatten(1).norm(dim=1).mean()


def test_differences_of_size_are_kept_and_the_tables_offset_is_not():
    small, large = (
        MetaTensor(phantom(0, (48, 48))["image"].as_tensor(), torch.diag(torch.tensor([n, n, 1, 1])))
        for n in (2.0, 2.4)
    )
    large.affine[:2, 3] = 500
    model = GeodesicSubspace.fit([small, large], progress=False)
    deformation = model.sample(small, np.random.RandomState(0), t_range=(1, 1))
    assert float(deformation.jacobian_determinant().median()) == pytest.approx(1.2**-2, rel=0.03)
    assert deformation.displacement()[:, 24, 24].norm() < 2


def test_unlabelled_scans_are_targets_and_weights_are_uniform_on_the_simplex(load, files_2d):
    model = GeodesicSubspace.fit([files_2d[0], *(item["image"] for item in files_2d[1:4])], progress=False)
    tie, rng, momenta = model.tie(files_2d[0]["image"]), np.random.RandomState(0), model.fitted.momenta(blind=False)
    goals = torch.stack([model.draw(tie, rng, (1, 1), 3).momentum().flatten() for _ in range(2000)])
    weights = torch.linalg.lstsq(momenta[1:].flatten(1).T, goals.T).solution
    torch.testing.assert_close(weights.sum(0), torch.ones(2000), atol=1e-3, rtol=0)
    torch.testing.assert_close((weights > 0.5).float().mean(1), torch.full((3,), 0.25), atol=0.03, rtol=0)


def test_strong_draws_are_shortened_counted_and_warned_about_once(model, load, files):
    fresh, image, rng = pickle.loads(pickle.dumps(model)), load(files[0])["image"], np.random.RandomState(0)
    fresh.__dict__.pop("folds", None)
    with pytest.warns(UserWarning, match="shortened so as not to fold") as caught:
        least = min(fresh.sample(image, rng, t_range=(25, 30)).jacobian_determinant().min() for _ in range(14))
    assert least > 0
    assert len(caught) == 1
    assert fresh.folds.draws == fresh.folds.shortened == 14


def test_a_loaded_pairwise_model_needs_references_for_unseen_scans_only(pairwise_model, files, unseen_files, tmp_path):
    pairwise_model.save(tmp_path / "model.safetensors")
    loaded, unseen = load_model(tmp_path / "model.safetensors"), unseen_files[0]["image"]
    assert loaded.tie(files[0]["image"]).index == 0
    with pytest.raises(PlacementError, match="with_references"):
        loaded.tie(unseen)
    assert torch.equal(loaded.with_references(files).tie(unseen).momenta, pairwise_model.tie(unseen).momenta)


def test_contains_and_subset(model_2d, files_2d, unseen_files, tmp_path):
    moved_copy = shutil.copy(files_2d[1]["image"], tmp_path / "renamed.nii.gz")
    assert model_2d.contains([files_2d[0], moved_copy, unseen_files[0]]) == [True, True, False]
    assert not model_2d.contains(unseen_files)
    fold = model_2d.subset(files_2d[:3], progress=False)
    assert fold.contains(files_2d) == [True] * 3 + [False] * 5
    assert fold.fingerprint == GeodesicSubspace.fit(files_2d[:3], progress=False).fingerprint
    with pytest.raises(ValueError, match=r"phantom_003.* is not among"):
        fold.subset(files_2d[2:4])


def test_a_supplied_template_is_used(files_2d, load):
    template = load(files_2d[4])["image"]
    tie = GeodesicSubspace.fit(files_2d[3:6], template=template, progress=False).tie(template)
    np.testing.assert_allclose(tie.pose[:2, :2], np.eye(2), atol=0.02)


def test_a_scan_of_something_else_is_reported_and_is_no_target(files_2d, tmp_path):
    stripes = np.sin(np.add.outer(np.arange(56), np.arange(48))) + np.random.default_rng(0).normal(size=(56, 48))
    nibabel.save(nibabel.Nifti1Image(stripes.astype("f4"), np.diag([1.5, 1.5, 1, 1])), tmp_path / "stripes.nii")
    with pytest.warns(UserWarning, match=r"left out of the targets: .*stripes\.nii"):
        model = GeodesicSubspace.fit([*files_2d[:5], tmp_path / "stripes.nii"], progress=False)
    assert model.fitted.targets[0].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(PlacementError, match="cannot be placed"):
        model.tie(tmp_path / "stripes.nii")
