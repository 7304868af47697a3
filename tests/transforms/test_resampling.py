"""Modes, padding, dtypes and shapes."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged
from monai.utils import GridSampleMode, GridSamplePadMode
from PIL import Image
from scipy import ndimage

from monai_geoaug import PlacementError, RandGeodesicDeform, RandGeodesicDeformd
from tests.transforms.helpers import (
    KEYS,
    deform,
    indices_read,
    interior,
    like,
    noise,
    oblique,
    ruled,
    ruler,
    same,
    values,
    with_ruler,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64]
SHIFT = {"t_range": (0, 0), "translate_range": [(15, 15)]}


def test_image_is_what_scipy_reads_at_the_same_places(scan, model):
    out = with_ruler(model)(ruled(scan))
    kept, read = interior(out["ruler"], scan["image"]), np.nan_to_num(indices_read(out["ruler"], scan["image"]))
    expected = ndimage.map_coordinates(scan["image"][0].numpy(), read, order=1)
    assert kept.float().mean() > 0.5
    assert np.abs(out["image"][0].numpy() - expected)[kept].max() < 1e-3 * expected.max()


def test_label_is_the_nearest_class_or_the_one_with_the_most_weight(scan):
    out = with_ruler(rotate_range=[0.3] * 3)(ruled(scan))
    kept, read = interior(out["ruler"], scan["image"]), np.nan_to_num(indices_read(out["ruler"], scan["image"]))
    label, found = scan["label"][0].numpy(), out["label"][0].numpy()
    winner = np.argmax([ndimage.map_coordinates((label == n) * 1.0, read, order=1) for n in range(4)], 0)
    nearest = ndimage.map_coordinates(label, read, order=0)
    assert ((found != winner) & (found != nearest))[kept].sum() <= 2
    assert (found != nearest)[kept].sum() > 0.5 * (winner != nearest)[kept].sum() > 10


@pytest.mark.parametrize("mode", ["label", "nearest"])
def test_no_class_is_invented(mode):
    classes = torch.tensor([0.0, 3.0, 200.0, 4001.0])
    out = deform("label", mode=mode, t_range=(2, 2))({"label": classes[(noise(1, 20, 22, 18) * 4).long()]})["label"]
    assert torch.equal(values(out).unique(), classes)


def test_thin_sheet_keeps_its_volume_on_average():
    sheet, transform = torch.zeros(1, 32, 32, 32), deform("label")
    sheet[:, 6:26, 16, 6:26] = 1
    volumes = [float(transform({"label": sheet})["label"].sum()) for _ in range(40)]
    assert np.mean(volumes) == pytest.approx(400, rel=0.07)


def test_soft_mask_keeps_to_its_own_values():
    mask = noise(1, 20, 22, 18)
    out = deform("mask", t_range=(2, 2))({"mask": mask})["mask"]
    assert torch.isin(values(out), mask).all()
    assert not same(out, mask)


def test_nested_masks_stay_nested(scan, model):
    label = values(scan["label"])
    scan["label"] = like(scan["label"], torch.cat([label >= 1, label >= 2, label >= 3]))
    transform = deform(model=model, rotate_range=[0.3] * 3)
    for _ in range(5):
        outer, middle, inner = values(transform(scan)["label"])
        assert inner.any()
        assert (outer >= middle).all()
        assert (middle >= inner).all()


def test_one_hot_labels_agree_with_the_label_map(scan):
    hot = like(scan["label"], torch.cat([values(scan["label"]) == n for n in range(4)]).float())
    for mode in ("nearest", "label"):
        out = deform(["label", "seg"], mode=mode)({**scan, "seg": hot})
        assert torch.equal(values(out["seg"]), torch.cat([values(out["label"]) == n for n in range(4)]).float())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_dtype_is_kept(dtype, prob):
    content = (noise(2, 14, 12, 10) * (1 if dtype == torch.bool else 100)).round()
    options = {"prob": prob, "padding_mode": 1}
    out = deform(**options)(dict.fromkeys(KEYS, content.to(dtype)))
    exact = deform(**options)(dict.fromkeys(KEYS, content))
    assert out["image"].dtype == out["label"].dtype == dtype
    assert same(out["label"].float(), exact["label"])
    assert (out["image"].float() - exact["image"]).abs().max() <= 0.501


def test_large_label_values_are_exact():
    label = (noise(1, 12, 12, 12) > 0.5) + 2**60
    assert values(deform("label")({"label": label})["label"]).unique().tolist() == [2**60, 2**60 + 1]


@pytest.mark.parametrize("form", ["big-endian", "reversed", "read-only", "fortran"])
def test_any_array_gives_what_its_tensor_does(form):
    array = noise(1, 12, 14, 10).numpy()
    given = {
        "big-endian": array.astype(">f4"),
        "reversed": array[:, ::-1].copy()[:, ::-1],
        "read-only": np.broadcast_to(array, array.shape),
        "fortran": np.asfortranarray(array),
    }[form]
    out = deform("image")({"image": given})["image"]
    assert isinstance(out, MetaTensor)
    assert same(out, deform("image")({"image": torch.from_numpy(array)})["image"])


def test_many_channels_move_as_each_would_alone():
    image = noise(40, 10, 12, 14).permute(0, 3, 1, 2)
    out = deform("image")({"image": image})["image"]
    assert torch.allclose(values(out)[37:38], values(deform("image")({"image": image[37:38]})["image"]), atol=1e-6)


def test_gradients_reach_the_image():
    image = noise(1, 10, 12, 8).requires_grad_()
    deform("image")({"image": image})["image"].sum().backward()
    assert float(image.grad.sum()) == pytest.approx(image.numel(), rel=1e-4)


def test_constant_background_stays_exactly_constant():
    image = MetaTensor(torch.full((1, 20, 24, 16), -1023.7), oblique())
    assert same(deform("image", rotate_range=[0.5] * 3)({"image": image})["image"], image)


def test_organ_at_a_face_is_padded_alike_in_image_and_label():
    label = torch.zeros(1, 20, 20, 20)
    label[:, :4, 5:15, 5:15] = 1
    out = deform(translate_range=[(5, 5)])({"image": label * 100, "label": label})
    assert out["label"][0, 0].any()
    assert ((out["image"] > 50) == (out["label"] > 0)).all()


def test_each_key_has_its_own_fill_value(scan):
    scan["label"] = scan["label"].to(torch.uint8)
    out = deform(padding_mode=(-1024, 255), **SHIFT)(scan)
    assert (out["image"][:, :5] == -1024).all()
    assert (out["label"][:, :5] == 255).all()
    assert same(out["label"][:, 5:], scan["label"][:, :-5])


@pytest.mark.parametrize(("padding", "numpy"), [("border", "edge"), ("reflection", "symmetric"), ("zeros", "constant")])
def test_named_padding_is_numpy_s(padding, numpy):
    image = noise(1, 20, 6, 7)
    out = deform("image", padding_mode=GridSamplePadMode(padding), mode=GridSampleMode.BILINEAR, **SHIFT)
    expected = np.pad(image.numpy(), [(0, 0), (15, 0), (0, 0), (0, 0)], numpy)[:, :20]
    assert np.allclose(out({"image": image})["image"].numpy(), expected, atol=1e-5)


def test_fill_value_that_does_not_fit_is_an_error():
    with pytest.raises(ValueError, match=r"-1 does not fit torch\.uint8"):
        deform("label", padding_mode=-1)({"label": torch.zeros(1, 8, 8, dtype=torch.uint8)})


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_one_slice_volume_is_deformed_in_its_plane(axis):
    picture = noise(1, 30, 26)
    out = deform("image")({"image": picture.unsqueeze(axis)})["image"]
    assert out.shape == picture.unsqueeze(axis).shape
    assert torch.allclose(values(out).squeeze(axis), values(deform("image")({"image": picture})["image"]), atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 2), (1, 9), (2, 2, 2), (40, 40, 2), (3, 200, 3)])
def test_tiny_and_thin_images_stay_in_range(shape):
    image = noise(1, *shape)
    out = deform("image")({"image": image})["image"]
    assert out.shape == image.shape
    assert image.min() - 1e-6 <= out.min() <= out.max() <= image.max() + 1e-6


def test_2d_model_deforms_pictures_and_one_slice_volumes_alike(files_2d, model_2d, load):
    scan = load(files_2d[0])
    out = deform(model=model_2d, t_range=(1, 1))(scan)
    slab = deform(model=model_2d, t_range=(1, 1))({key: scan[key][..., None] for key in KEYS})
    assert not same(out["label"], scan["label"])
    assert same(slab["label"][..., 0], out["label"])


def test_png_is_two_dimensional_despite_its_affine(tmp_path):
    Image.fromarray((noise(20, 30, 3) * 255).byte().numpy()).save(tmp_path / "a.png")
    scan = Compose([LoadImaged("image"), EnsureChannelFirstd("image")])({"image": tmp_path / "a.png"})
    out = deform("image", t_range=(0, 0), translate_range=[(4, 4)], spatial_size=(28, 20))(scan)["image"]
    assert same(out[:, 3:], scan["image"][:, :25])
    assert out.affine[:, 3].tolist() == [1, 0, 0, 1]


def test_volume_without_its_channel_axis_is_an_error(files):
    with pytest.raises(PlacementError, match="EnsureChannelFirstd"):
        deform()(LoadImaged(KEYS)(files[0]))


def test_array_transform_equals_the_dictionary_one(scan, model):
    expected, transform = deform(model=model)(scan), RandGeodesicDeform(model, prob=1.0)
    assert same(transform.set_random_state(0)(scan["image"]), expected["image"])
    label = transform.set_random_state(0)(scan["label"], mode="label", tie=model.tie(scan["image"]))
    assert same(label, expected["label"])


def test_array_transform_overrides_last_for_one_call(scan):
    transform, given = RandGeodesicDeform(prob=1.0, padding_mode=-5, **SHIFT), ruler(scan["image"])
    assert (transform(given, padding_mode=0)[:, 0] == 0).all()
    assert (transform(given)[:, 0] == -5).all()
    assert torch.allclose(values(transform.inverse(transform(given)))[:, :20], values(given)[:, :20], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ["image", "t2"]}, "'t2' holds intensities or labels"),
        ({"mode": "bicubic"}, "mode must be"),
        ({"mode": ["bilinear"] * 3}, "one for each"),
        ({"mode": {"lable": "label"}}, "lable"),
        ({"padding_mode": "wrap"}, "padding_mode must be"),
        ({"prob": 50}, "prob"),
        ({"t_range": (2, -1)}, "t_range"),
        ({"t_range": 1.0}, "t_range"),
        ({"num_targets": 0}, "num_targets"),
        ({"scale_range": 1.2}, "scale_range"),
        ({"rotate_range": [(0, 1, 2)]}, "rotate_range"),
        ({"spatial_size": (9.5, 9, 9)}, "spatial_size"),
    ],
)
def test_bad_arguments_fail_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        RandGeodesicDeformd(**{"keys": KEYS, **options})


def test_a_path_in_place_of_an_image_asks_for_loading(files):
    with pytest.raises(TypeError, match="LoadImaged"):
        deform()(files[0])


@pytest.mark.parametrize("present", [[], ["image"], ["label"]])
def test_any_subset_of_keys_moves_as_the_whole_does(scan, model, present):
    whole = deform(model=model)(scan)
    out = deform(model=model, allow_missing_keys=True)({"note": 1, **{key: scan[key] for key in present}})
    assert list(out) == ["note", *present]
    assert all(same(out[key], whole[key]) for key in present)


def test_missing_key_is_otherwise_an_error(scan):
    with pytest.raises(KeyError, match="allow_missing_keys"):
        deform(prob=0.0)({"image": scan["image"]})
