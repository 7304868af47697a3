"""What lies outside the field of view is no anatomy, whatever its value."""

import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor
from scipy import ndimage

from monai_geoaug import GeodesicSubspace, register
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import transform_points
from monai_geoaug.io import as_scan
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.registration.preparation import registration_image

VALUES = -3024, -1024, 0, 32767
SHAPES = (72, 64), (40, 44, 36)


def ct(seed, shape):
    """A phantom in Hounsfield units, with noise in the air."""
    scan = phantom(seed, shape)
    noise = torch.randn(scan["image"].shape, generator=torch.Generator().manual_seed(seed))
    return scan["image"] / scan["image"].max() * 1500 - 1000 + 5 * noise, scan["label"]


def border(image, value):
    return transforms.BorderPad([7, 12, 0, 9, 3, 3][: 2 * image.ndim - 2], value=value)(image)


def sliver(image, value):
    return transforms.BorderPad([0, 1, 0, 0, 0, 0][: 2 * image.ndim - 2], value=value)(image)


def circle(image, value):
    x, y = np.ogrid[: image.shape[1], : image.shape[2]]
    image = image.clone()
    image[0, torch.tensor(np.hypot(x - x.mean(), y - y.mean()) > min(x.size, y.size) / 2)] = value
    return image


def turned(image, value):
    angle = 0.3 if image.ndim == 3 else (0.3, 0.1, -0.2)
    return transforms.Rotate(angle, keep_size=False, padding_mode="zeros")(image - value) + value


def resampled(image, value):
    return transforms.Spacing([1.7] * (image.ndim - 1))(border(image, value))


def twice(image, value):
    return border(circle(image, -2000), value)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pad", [border, sliver, circle, turned, resampled, twice])
def test_the_same_is_compared_for_any_value(shape, pad):
    image, _ = ct(0, shape)
    first, *others = (registration_image(as_scan(pad(image, value))) for value in VALUES)
    truth, in_view = registration_image(as_scan(image)).image.resample(first.grid)
    assert not first.mask.values[0][~in_view].any()
    for other in others:
        both = (first.mask.values * other.mask.values).bool()
        assert both.sum() > 0.85 * first.mask.values.sum()
        assert (other.image.values - first.image.values)[both].abs().max() < 0.02
        assert (other.image.values - truth)[both].abs().mean() < 0.03


@pytest.mark.parametrize(
    ("shape", "pad"), [*((SHAPES[0], pad) for pad in (border, circle, turned)), (SHAPES[1], twice)]
)
def test_a_registration_stays_as_it_is_without_padding(shape, pad):
    (moving, label), (fixed, _) = ct(0, shape), ct(1, shape)
    points = transform_points(Grid.of(label).voxel_to_world, np.argwhere(label.numpy()[0] > 1)[::5])
    plain = register(moving, fixed).map_points(points)
    for pair in ((pad(moving, 32767), fixed), (moving, pad(fixed, -3024))):
        assert np.linalg.norm(register(*pair).map_points(points) - plain, axis=1).mean() < 1.5  # Voxels are 2 wide.


def test_a_fit_and_its_ties_ignore_padding():
    images = [ct(seed, SHAPES[0])[0] for seed in range(5)]
    plain = GeodesicSubspace.fit(images[:4], progress=False)
    padded = GeodesicSubspace.fit(list(map(border, images[:4], VALUES, strict=True)), progress=False)
    expected = plain.tie(images[4]).score
    assert padded.tie(images[4]).score == pytest.approx(expected, abs=0.03)
    assert plain.tie(border(images[4], 32767)).score == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_outline_of_masked_anatomy_is_kept_on_any_background(shape):
    scan = phantom(0, shape)
    mask = torch.tensor(ndimage.binary_fill_holes(scan["label"].numpy()[0] > 0))[None]
    first, *others = (registration_image(as_scan(scan["image"].where(mask, value))) for value in (0, -3024, 32767))
    for other in others:
        assert other.mask is None
        torch.testing.assert_close(other.image.values, first.image.values, atol=0.02, rtol=0)


@pytest.mark.parametrize("page", [0, 1])
def test_a_stroke_keeps_its_page(page):
    ink = np.zeros((64, 64), np.float32)
    ink[10:54, 28:36] = 1
    ink = ndimage.rotate(ink, 20, reshape=False, order=1)
    subject = registration_image(as_scan(MetaTensor(np.abs(page - ink)[None])))
    assert subject.mask is None
    np.testing.assert_allclose(subject.image.values[0], np.abs(page - ink), atol=0.05)


@pytest.mark.parametrize("shape", [(32, 32), (48, 44), (128, 128)])
def test_round_anatomy_on_black_is_no_field_of_view(shape):
    assert all(registration_image(as_scan(phantom(seed, shape)["image"])).mask is None for seed in range(8))
