"""Finding anatomy at any angle and size, with masks and labels, and knowing when it was not found."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

from monai_geoaug import GeodesicSubspace, RegistrationSettings, kernels, register
from monai_geoaug.geometry import Grid, affine
from monai_geoaug.geometry.grid import about, transform_points
from monai_geoaug.io import as_scan
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.registration.confidence import LEAST_CONFIDENCE
from monai_geoaug.registration.folds import without_folds
from monai_geoaug.registration.landmarks import led_by_labels
from monai_geoaug.registration.pair import best_attempt, registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import Volume

pytestmark = pytest.mark.slow

PICTURE = 64, 60


def posed(image, linear):
    """The same voxels under a header that turns and zooms them, and that map."""
    grid = Grid.of(image)
    pose = about(linear, grid.centre)
    return MetaTensor(image.as_tensor(), torch.tensor(pose @ grid.voxel_to_world)), pose


def turn(degrees, axis=None):
    if axis is None:
        return affine.rotation(np.radians([degrees]), 2)
    return Rotation.from_euler(axis, degrees, degrees=True).as_matrix()


def organs(scan):
    return transform_points(Grid.of(scan["label"]).voxel_to_world, np.argwhere(scan["label"].numpy()[0])[::7])


def subject(scan):
    found = registration_image(as_scan(scan["image"]))
    return replace(found, label=Volume(scan["label"].as_tensor().int(), found.grid))


def stack(seed):
    scan = phantom(seed, (48, 48, 12))
    return {key: MetaTensor(x.as_tensor(), x.affine * torch.tensor([1, 1, 4, 1])) for key, x in scan.items()}


@pytest.mark.parametrize(
    ("scan", "linear"),
    [
        (phantom(0, PICTURE), 2.2 * turn(130)),
        (phantom(0, PICTURE), 0.5 * turn(180)),
        (stack(0), turn(-115, "z")),
        (stack(0), turn(50, "z") @ turn(180, "x")),
    ],
)
def test_any_turn_is_found(scan, linear):
    fixed, pose = posed(scan["image"], linear)
    found = register(scan["image"], fixed)
    errors = np.linalg.norm(found.map_points(organs(scan)) - transform_points(pose, organs(scan)), axis=1)
    assert errors.mean() < 0.5 * Grid.of(fixed).spacing.min()
    assert found.jacobian_determinant().min() > 0


def test_a_template_is_built_from_scans_at_all_angles():
    scans = [phantom(seed, PICTURE) for seed in range(5)]
    images, poses = zip(
        *(posed(x["image"], turn(a)) for x, a in zip(scans, (0, 179, -179, 90, -60), strict=True)), strict=True
    )
    fit = GeodesicSubspace.fit(images, progress=False).fitted
    bright = [
        transform_points(Grid.of(x["label"]).voxel_to_world, np.argwhere(x["label"].numpy()[0] == 2).mean(0))
        for x in scans
    ]
    places = [
        transform_points(np.linalg.solve(a, b), x)
        for a, b, x in zip(fit.scans.poses.numpy(), poses, bright, strict=True)
    ]
    assert np.std(places, 0).max() < 4  # Two pixels.


def test_what_is_masked_out_has_no_effect():
    moving, fixed = phantom(0, PICTURE), phantom(1, PICTURE)
    mask = torch.ones(1, *PICTURE)
    mask[:, 20:34, 8:24] = 0
    clean, spoilt, unmasked = (
        register(moving["image"], image, fixed_mask=given).map_points(organs(moving))
        for spoilt in [
            fixed["image"].where(mask > 0, 9e3 * torch.rand(mask.shape, generator=torch.Generator().manual_seed(0)))
        ]
        for image, given in ((fixed["image"], mask), (spoilt, mask), (spoilt, None))
    )
    np.testing.assert_allclose(spoilt, clean, atol=1e-3)
    assert np.abs(unmasked - clean).max() > 2
    with pytest.raises(ValueError, match="nothing to register in the mask of the moving image"):
        register(moving["image"], fixed["image"], moving_mask=0 * mask)


def test_the_surround_of_a_fan_is_not_compared():
    x, y = np.mgrid[-100:100, 30:190]
    fan = (np.abs(x) < 0.7 * y) & (np.hypot(x, y) > 50) & ~((x > 50) & (y > 160))
    speckle = np.random.default_rng(0).uniform(1, 255, fan.shape)
    mask = registration_image(as_scan((speckle * fan)[None])).mask.values[0].numpy()
    assert mask[~fan].mean() < 0.01
    assert mask[fan].mean() > 0.9


def test_labels_turn_what_intensities_cannot_tell_apart():
    scan = phantom(0, PICTURE)
    scan["image"] = scan["image"] + scan["image"].flip(1, 2)
    turned = {key: posed(x, turn(180))[0] for key, x in scan.items()}
    with registering():
        pose = led_by_labels(subject(scan), subject(turned), np.eye(3), "lncc")
    np.testing.assert_allclose(pose[:2, :2], turn(180), atol=0.05)


def test_a_lesion_does_not_move_a_pose():
    first, second = (phantom(0, (32, 36, 30)) for _ in range(2))
    for scan, start in ((first, 7), (second, 20)):
        scan["label"].zero_()[0, start : start + 5, start : start + 5, 12:17] = 1
    with registering():
        pose = led_by_labels(subject(first), subject(second), np.eye(4), "lncc")
    np.testing.assert_array_equal(pose, np.eye(4))


@pytest.mark.parametrize("shape", [PICTURE, (32, 36, 30)])
def test_confidence_tells_anatomy_from_anything_else(shape):
    noise = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    stripes = torch.tensor(np.sin(np.indices(shape).sum(0) / 3))[None]
    still = registration_image(as_scan(phantom(0, shape, 1.0)["image"]))
    with registering():
        right, *wrong = (
            best_attempt(registration_image(as_scan(image)), still, RegistrationSettings()).confidence
            for image in (phantom(1, shape, 1.0)["image"], noise, stripes)
        )
    assert max(wrong) < LEAST_CONFIDENCE[len(shape)] < right


@pytest.mark.parametrize("shape", [(20, 20), (14, 14, 14)])
def test_a_fold_is_smoothed_where_it_is(shape):
    field = 0.05 * torch.randn(len(shape), *shape, generator=torch.Generator().manual_seed(0))
    field[(0, *[3] * len(shape))] = 2.5
    assert kernels.folds(field)
    mended = without_folds(field)
    assert not kernels.folds(mended)
    assert torch.equal(mended[:, 8:], field[:, 8:])


@pytest.mark.parametrize(("name", "pair", "least"), [("acdc", (0, 4), 0.55), ("hc18", (0, 2), 0.9)])
def test_real_scans_at_other_angles_and_sizes(real_files, load, name, pair, least):
    moving, fixed = (real_files(name)[n] for n in pair)
    found, truth = register(moving["image"], fixed["image"])(load(moving)["label"], "label"), load(fixed)["label"]
    assert 2 * ((found == truth) & (truth > 0)).sum() / ((found > 0).sum() + (truth > 0).sum()) > least


def test_a_fit_ignores_what_its_masks_leave_out():
    scans, mask = [phantom(seed, PICTURE) for seed in range(3)], torch.ones(1, *PICTURE)
    mask[:, 20:34, 8:24] = 0

    def momenta(fill, **options):
        data = [{"image": scan["image"], "roi": mask} for scan in scans[:2]] + [{"image": scans[2]["image"]}]
        data[0]["image"] = data[0]["image"].where(mask > 0, fill)
        return GeodesicSubspace.fit(data, progress=False, **options).fitted.scans.momenta[0]

    clean = momenta(100.0, mask_key="roi")
    assert (momenta(700.0, mask_key="roi") - clean).norm() < 0.01 * clean.norm()
    assert (momenta(700.0) - clean).norm() > 0.1 * clean.norm()
    with pytest.raises(ValueError, match="Check mask_key"):
        momenta(0.0, mask_key="mask")


@pytest.mark.filterwarnings("ignore:.*registered poorly")
def test_a_model_of_fetal_heads_fails_an_abdomen_and_noise(real_files, load):
    model = GeodesicSubspace.fit([item["image"] for item in real_files("hc18")[:12]], progress=False)
    abdomen = load(real_files("chaos")[0])["image"].as_tensor()[..., 20]
    for image in (abdomen, torch.rand(1, 400, 270)):
        assert model.register(MetaTensor(image)).failed
    assert not model.register(load(real_files("hc18")[20])["image"]).failed
