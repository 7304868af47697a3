"""The option that gives back what interpolation blurs."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from scipy import ndimage

from monai_geoaug import RandGeodesicAppearanced, RandGeodesicBatchd, RandGeodesicCropd, RandGeodesicDeform
from monai_geoaug.geometry import images
from tests.transforms.helpers import KEYS, deform, noise, same, values


def detail(image):
    return float(np.std(ndimage.laplace(values(image)[0].double().numpy())[3:-3, 3:-3, 3:-3]))


def test_it_takes_scipys_laplacian_off_the_image_and_leaves_the_label(scan, model):
    soft, sharp = (deform(model=model, sharpen=sharpen)(scan) for sharpen in (False, True))
    image = soft["image"][0].numpy()
    expected = (image - 0.12 * ndimage.laplace(image, mode="nearest")).clip(image.min(), image.max())
    anatomy = ndimage.binary_erosion(soft["label"][0].numpy() > 0)
    np.testing.assert_allclose(sharp["image"][0].numpy()[anatomy], expected[anatomy], atol=1e-5 * image.max())
    assert np.abs(image - expected)[anatomy].max() > 0.01 * image.max()
    assert same(sharp["label"], soft["label"])


def test_a_real_scan_keeps_its_detail(hippocampus_model, real_files, load):
    scan = load(real_files("hippocampus")[0])
    soft, sharp = (
        np.mean([detail(deform(KEYS, hippocampus_model, seed, sharpen=sharpen)(scan)["image"]) for seed in range(8)])
        / detail(scan["image"])
        for sharpen in (False, True)
    )
    assert soft < 0.75
    assert 0.85 < sharp < 1.15


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.float16, torch.float32, torch.float64])
def test_dtype_range_and_a_constant_background_are_kept(dtype):
    image = torch.full((1, 40, 40), 100.0)
    image[:, 14:26, 14:26] = (noise(1, 12, 12) > 0.5) * 255
    soft, sharp = (
        values(RandGeodesicDeform(prob=1, sharpen=sharpen).set_random_state(0)(image.to(dtype)))
        for sharpen in (False, True)
    )
    assert sharp.dtype == dtype
    soft, sharp = soft.double(), sharp.double()
    assert sharp.std() > soft.std()
    assert soft.min() <= sharp.min() < sharp.max() <= soft.max()
    assert (sharp[:, :6] == 100).all()
    assert (sharp[soft == 100] != 100).sum() <= 4


@pytest.mark.parametrize("options", [{"t_range": (0, 0)}, {"prob": 0}, {"prob": 0, "spatial_size": 12}])
def test_what_is_not_deformed_is_not_sharpened(scan, model, options):
    soft, sharp = (deform(model=model, sharpen=sharpen, **options)(scan)["image"] for sharpen in (False, True))
    assert same(soft, sharp)


def test_patches_batches_and_lent_appearance_are_sharpened(scan, model, files):
    def results(sharpen):
        lending = {"unlabelled": files[1:], "appearance_prob": 1, "mask": False}
        yield deform(KEYS, model, kind=RandGeodesicCropd, spatial_size=16, sharpen=sharpen)(scan)[0]["image"]
        yield deform(KEYS, model, kind=RandGeodesicBatchd, sharpen=sharpen)(list_data_collate([scan]))["image"][0]
        yield deform(KEYS, model, kind=RandGeodesicAppearanced, sharpen=sharpen, **lending)(scan)["image"]

    for soft, sharp in zip(results(False), results(True), strict=True):
        assert isinstance(sharp, MetaTensor)
        assert detail(sharp) > 1.2 * detail(soft)


@pytest.mark.parametrize("shift", [5, 5.3])
def test_a_fill_value_draws_no_rim(shift):
    image = 40 + noise(1, 32, 32)
    image[:, 24:28, 14:18] = 1000
    options = {"padding_mode": -1024, "t_range": (0, 0), "translate_range": [(shift, shift)]}
    assert RandGeodesicDeform(prob=1, sharpen=True, **options)(image)[:, :12].max() < 42


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_missing_values_neither_spread_nor_lift_the_range(dtype):
    image = noise(1, 12, 12).to(dtype)
    low, high = image.aminmax()
    image[0, 3, 3], image[0, 8, 8] = torch.nan, torch.inf
    result = images.sharpened(image)
    assert torch.equal(result.isfinite(), image.isfinite())
    assert result[0, 8, 8] == torch.inf
    assert low <= result[result.isfinite()].min() < result[result.isfinite()].max() <= high
