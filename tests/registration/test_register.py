import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor

from monai_geoaug import RandomGeodesics, RegistrationSettings, register
from monai_geoaug.geometry import Grid, affine
from monai_geoaug.geometry.grid import about, homogeneous, transform_points
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.registration.label_loss import dice
from monai_geoaug.registration.lbfgs import minimise


def overlap(left, right):
    left, right = left.as_tensor().long(), right.as_tensor().long()
    return float(dice(left, right, right.unique()[1:]).mean())


def test_dice_by_hand():
    found = dice(torch.tensor([0, 1, 1, 5, 9]), torch.tensor([1, 1, 0, 5, 5]), torch.tensor([1, 3, 5]))
    torch.testing.assert_close(found, torch.tensor([0.5, 0, 2 / 3]))


def test_descent_solves_each_of_a_batch_of_quadratics():
    curvatures, goals = torch.logspace(0, 2, 12).view(2, 6), torch.linspace(-1, 1, 12).view(2, 6)
    found = minimise(
        lambda x: (curvatures * (x - goals) ** 2).sum(1), torch.zeros(2, 6), evaluations=40, reach=0.3, tolerance=1e-9
    )
    torch.testing.assert_close(found, goals, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(40, 44, 36), (72, 64)])
@pytest.mark.parametrize("similarity", ["lncc", "ssd", "mi"])
def test_a_known_deformation_is_found_from_far_away(shape, similarity):
    scan, dims = phantom(0, shape), len(shape)
    truth, grid = (
        RandomGeodesics(magnitude=0.025).sample(scan["image"], np.random.RandomState(0), t_range=(1, 1)),
        Grid.of(scan["image"]),
    )
    pose = homogeneous(np.eye(dims), 300) @ about(affine.rotation(np.array([0.4, 0.1, -0.15]), dims) * 1.1, grid.centre)
    values = truth(scan["image"]).as_tensor()
    fixed = MetaTensor(-values if similarity == "mi" else values / 900 - 5, torch.tensor(pose @ grid.voxel_to_world))
    fixed = transforms.Spacing([2.0, 2.6, 3.0][:dims])(transforms.Flip(0)(fixed))
    found = register(scan["image"], fixed, settings=RegistrationSettings(similarity=similarity))
    points = transform_points(grid.voxel_to_world, np.argwhere(scan["label"].numpy()[0])[::5])
    errors = np.linalg.norm(found.map_points(points) - transform_points(pose, truth.map_points(points)), axis=1)
    assert errors.mean() < 1.5
    assert found.jacobian_determinant().min() > 0
    assert Grid.of(found(scan["label"], "label")).matches(Grid.of(fixed))


def test_the_unit_of_length_does_not_matter():
    results = []
    for spacing in (0.05, 2.0, 40.0):
        moving, fixed = (phantom(seed, (48, 44), spacing) for seed in (0, 1))
        results.append(overlap(register(moving["image"], fixed["image"])(moving["label"], "label"), fixed["label"]))
    assert min(results) > 0.9
    assert np.ptp(results) < 0.02


@pytest.mark.parametrize(("name", "least"), [("hippocampus", 0.76), ("ixi-deep-brain", 0.81), ("ixi-head", 0.6)])
def test_real_pairs_from_paths(real_files, load, name, least):
    files, results = real_files(name), []
    for moving, fixed in zip(files[0:4:2], files[1:4:2], strict=True):
        found = register(moving["image"], fixed["image"])
        results.append(overlap(found(load(moving)["label"], "label"), load(fixed)["label"]))
        assert found.jacobian_determinant().min() > 0
    assert np.mean(results) > least


def test_a_picture_and_a_volume_cannot_be_registered():
    with pytest.raises(ValueError, match="is 2D but the fixed image is 3D"):
        register(phantom(0, (20, 20))["image"], phantom(0, (20, 20, 20))["image"])
