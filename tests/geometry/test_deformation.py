import copy
import pickle

import numpy as np
import pytest
import SimpleITK
import torch
from monai.data import MetaTensor

from monai_geoaug import Deformation, RandomGeodesics
from monai_geoaug.geometry import Grid, affine
from monai_geoaug.geometry.grid import homogeneous, transform_points
from monai_geoaug.io.phantoms import phantom


def oblique(dims=3):
    """A scan that is anisotropic, mirrored and turned about every axis."""
    to_world = homogeneous(
        affine.rotation(np.array([0.3, -0.2, 0.5]), dims) * [-1.1, 0.8, 3.0][:dims], [12, -40, 7][:dims]
    )
    image = phantom(0, (40, 48, 18)[:dims])["image"].as_tensor()
    return MetaTensor(image / image.max(), torch.tensor(to_world))


def drawn(image, seed=0):
    return RandomGeodesics(magnitude=0.05).sample(image, np.random.RandomState(seed), t_range=(1, 1))


def in_itk(image):
    """Built from the affine by hand, with none of the package's code."""
    dims = image.ndim - 1
    to_lps = np.diag([-1, -1, 1][:dims]) @ image.affine.numpy()[:dims]
    spacing = np.linalg.norm(to_lps[:, :dims], axis=0)
    result = SimpleITK.GetImageFromArray(image.numpy()[0].T)
    result.SetSpacing(spacing.tolist())
    result.SetOrigin(to_lps[:, -1].tolist())
    result.SetDirection((to_lps[:, :dims] / spacing).ravel().tolist())
    return result


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize(
    ("mode", "interpolator"), [("bilinear", SimpleITK.sitkLinear), ("nearest", SimpleITK.sitkNearestNeighbor)]
)
def test_simpleitk_resamples_as_we_do(dims, inverted, mode, interpolator):
    image = oblique(dims)
    deformation = drawn(image).inverse() if inverted else drawn(image)
    theirs = SimpleITK.GetArrayFromImage(SimpleITK.Resample(in_itk(image), deformation.to_sitk(), interpolator, -1.0)).T
    ours = deformation(image, mode, -1.0).numpy()[0]
    assert np.abs(ours - image.numpy()[0]).max() > 0.3
    assert np.mean(np.abs(ours - theirs) > 1e-3) < 1e-3


@pytest.mark.parametrize("dims", [2, 3])
def test_points_move_with_the_anatomy_and_agree_with_simpleitk(dims):
    image = oblique(dims)
    grid, deformation = Grid.of(image), drawn(image)
    voxels = np.random.default_rng(0).integers(5, 13, (40, dims))
    outputs, flip = transform_points(grid.voxel_to_world, voxels), np.array([-1, -1, 1][:dims])
    transform = deformation.to_sitk()
    inputs = np.array([transform.TransformPoint(point * flip) for point in outputs]) * flip
    assert np.abs(inputs - outputs).max() > 1
    np.testing.assert_allclose(deformation.map_points(inputs), outputs, atol=2e-3)
    np.testing.assert_allclose(deformation.inverse().map_points(outputs), inputs, atol=2e-3)
    assert deformation.map_points(torch.tensor(inputs).float()).dtype == torch.float32
    assert deformation.map_points(np.zeros((0, dims))).shape == (0, dims)


@pytest.mark.parametrize("inverted", [False, True])
def test_the_jacobian_against_finite_differences(inverted):
    image = MetaTensor(torch.rand(1, 90, 80, 70), torch.diag(torch.tensor([1.0, 1.2, 1.5, 1])))
    deformation = drawn(image).inverse() if inverted else drawn(image)
    slopes = np.array([np.gradient(part, 1.0, 1.2, 1.5) for part in deformation.displacement().numpy()])
    expected, found = (
        np.linalg.det(np.moveaxis(slopes, (0, 1), (-2, -1)) + np.eye(3)),
        deformation.jacobian_determinant().numpy(),
    )
    assert found.std() > 0.2
    assert np.abs(found - expected).mean() < 0.03


def test_an_affine_has_its_closed_forms():
    grid, motion = Grid.of(oblique()), homogeneous(np.diag([1.25, 1.0, 2.0]), [3, 0, -1])
    deformation = Deformation.affine(grid, motion)
    torch.testing.assert_close(deformation.jacobian_determinant(), torch.full(grid.shape, 0.4))
    np.testing.assert_allclose(deformation.map_points([[4, 1, 1]]), [[8, 1, 1]], atol=1e-9)


def test_lps_and_ras_copies_of_a_scan_are_warped_alike():
    image = oblique()
    flipped = torch.diag(torch.tensor([-1.0, -1, 1, 1])).double() @ image.affine
    lps = MetaTensor(image.as_tensor(), meta={"affine": flipped, "space": "LPS"})
    deformation = drawn(image).onto(Grid.of(image).window((2, 3, 1), (20, 20, 9)))
    torch.testing.assert_close(deformation(lps).as_tensor(), deformation(image).as_tensor())
    assert Grid.of(deformation(lps)).matches(deformation.target)


def test_types_are_kept_and_copies_are_cheap():
    image = oblique()
    deformation = drawn(image)
    expected = deformation(image).numpy()
    np.testing.assert_array_equal(deformation(image.numpy()), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(deformation))(image).numpy(), expected)
    assert type(deformation(image.as_tensor())) is torch.Tensor
    assert copy.deepcopy(deformation) is deformation


def test_the_warp_is_differentiable_in_the_image():
    values = oblique().as_tensor().requires_grad_()
    drawn(oblique())(values).sum().backward()
    assert float(values.grad.sum()) == pytest.approx(values.numel(), rel=1e-4)


def test_bad_input_names_its_fault():
    deformation = drawn(oblique())
    with pytest.raises(ValueError, match="must have one spatial shape"):
        deformation(torch.zeros(1, 8, 8, 8))
    with pytest.raises(ValueError, match="channels come first"):
        deformation(torch.zeros(40, 48, 18))
    with pytest.raises(ValueError, match=r"\(N, 3\)"):
        deformation.map_points(np.zeros((4, 2)))
    with pytest.raises(ValueError, match="singular"):
        Grid.from_affine((4, 4, 4), np.zeros((4, 4)))


def test_a_coronal_slice_keeps_its_lengths_in_2d():
    to_world = homogeneous(affine.rotation(np.array([1.4, 0.1, 0.2]), 3) * [0.5, 2.0, 7.0])
    np.testing.assert_allclose(Grid.from_affine((8, 9), to_world).spacing, [0.5, 2.0])
    np.testing.assert_allclose(Grid.from_affine((8, 1, 9), to_world).flattened().spacing, [0.5, 7.0])
