"""Thick slices stay in their planes."""

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_geoaug import GeodesicTTAInferer, RandGeodesicCropd, RandomGeodesics
from tests.transforms.helpers import KEYS, check_inverse, deform, oblique, ruler, values

TILT = torch.from_numpy(mt.create_rotate(3, (0.3, -0.2, 0.1))).double()


def stack(spacing, shape=(30, 28, 8)):
    """Slices along the thickest axis, each filled with its own number."""
    index = torch.from_numpy(np.indices(shape)[np.argmax(spacing)]).float()[None]
    return MetaTensor(index, TILT @ oblique(spacing))


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 8), (6, 2, 1)])
@pytest.mark.parametrize(
    "options", [{}, {"detail": 1}, {"rotate_range": [3] * 3, "scale_range": [0.2] * 3, "translate_range": [9] * 3}]
)
def test_no_slice_shows_another(spacing, options):
    image = stack(spacing, (30, 28, 8) if spacing[2] > 2 else (8, 28, 30))
    transform = deform("image", t_range=(1, 2), **options)
    for _ in range(3):
        out = transform({"image": image})["image"]
        assert (out - image).abs().max() < 1e-3
        deformation = transform.deformation_of(out)
        assert deformation.displacement().norm(dim=0).mean() > 0.3
        assert deformation.jacobian_determinant().min() > 0


@pytest.mark.parametrize(
    ("spacing", "in_plane", "kept"),
    [((2, 2, 5.9), "auto", False), ((2, 2, 6), "auto", True), ((2, 2, 2.1), True, True), ((2, 2, 9), False, False)],
)
def test_auto_is_for_slices_three_times_as_thick_as_pixels(spacing, in_plane, kept):
    image = stack(spacing)
    warped = RandomGeodesics().sample(image, np.random.RandomState(0), t_range=(1, 1), in_plane=in_plane)(image)
    assert bool((warped - image).abs().max() < 1e-3) == kept


def test_a_turn_is_about_the_slices_own_normal():
    image = ruler(stack((1.5, 1.5, 8)))
    transform = deform("image", t_range=(0, 0), rotate_range=[0.5, 0.5, (0.7, 0.7)])
    pull = transform.deformation_of(transform({"image": image})["image"]).pull
    linear, normal = (pull.after @ pull.before)[:3, :3], image.affine[:3, 2].numpy()
    np.testing.assert_allclose(linear @ normal, normal, atol=1e-9)
    assert np.trace(linear) == pytest.approx(1 + 2 * np.cos(0.7))


def test_a_learned_draw_stays_in_plane_and_is_inverted(model, scan):
    thick = mt.Spacingd(KEYS, (3, 3, 9), mode=("bilinear", "nearest"))(scan)["image"]
    deformation = model.sample(thick, np.random.RandomState(0), t_range=(1, 1))
    assert deformation.displacement()[2].abs().max() < 1e-3
    assert deformation.displacement().norm(dim=0).mean() > 1
    check_inverse(deformation, thick)


def test_one_slice_of_a_volume_is_deformed_as_it_is_within_it(model, scan):
    whole = deform(model=model, in_plane=True, t_range=(1, 1))(scan)
    cut = mt.SpatialCropd(KEYS, roi_slices=[slice(None), slice(None), slice(11, 12)])
    alone = deform(model=model, t_range=(1, 1))(cut(scan))
    assert torch.allclose(alone["image"], cut(whole)["image"], atol=1e-3 * scan["image"].max())


def test_patches_and_views_of_thick_slices_keep_them():
    image = stack((1.5, 1.5, 8))
    for patch in deform("image", kind=RandGeodesicCropd, spatial_size=(16, 16, 1), num_samples=4)({"image": image}):
        assert (values(patch["image"]) - values(patch["image"])[0, 0, 0, 0].round()).abs().max() < 1e-3
    views = []
    GeodesicTTAInferer(activation=None, num_samples=3)(image[None], lambda view: views.append(view) or view)
    assert all((view - image).abs().max() < 1e-3 for view in views)
