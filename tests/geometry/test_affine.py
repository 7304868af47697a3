import numpy as np
import pytest
import scipy.linalg

from monai_geoaug.geometry import affine

TILT = affine.rotation(np.array([0.4, -0.7, 0.2]), 3)


def turned(degrees, dims):
    angle = np.radians(degrees)
    return affine.rotation([angle], 2) if dims == 2 else TILT @ affine.rotation([angle], 3) @ TILT.T


@pytest.mark.parametrize(
    "logarithm",
    [
        [[0, 0.3], [0, 0]],
        [[0.2, 0], [5, 0.2]],
        [[0, 0.3], [1e-13, 0]],
        [[0, 0.3, -0.1], [0, 0, 0.2], [0, 0, 0]],
        TILT @ [[0.1, 0.4, 0], [0, 0.1, 0], [0, 0, -0.3]] @ TILT.T,
    ],
)
def test_the_logarithm_of_a_shear(logarithm):
    np.testing.assert_allclose(affine.log(scipy.linalg.expm(np.array(logarithm))), logarithm, atol=1e-7)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("degrees", [90, 170, 179, 179.9, 180, -179.99, 181])
def test_a_turn_by_any_angle_has_a_logarithm(degrees, dims):
    linear = 1.2 * turned(degrees, dims)
    np.testing.assert_allclose(scipy.linalg.expm(affine.log(linear)), linear, atol=1e-9)


@pytest.mark.parametrize("dims", [2, 3])
def test_half_a_turn_with_a_stretch_keeps_its_turn_and_its_volume(dims):
    linear = turned(180, dims) @ np.diag([1.1, 0.9, 1.05][:dims])
    back = scipy.linalg.expm(affine.log(linear))
    assert np.linalg.det(back) == pytest.approx(np.linalg.det(linear))
    np.testing.assert_allclose(back, linear, atol=0.12)
