"""The option that adds variation finer than the model's."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from scipy import ndimage

from monai_geoaug import (
    JointSettings,
    RandGeodesicAppearanced,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    RandGeodesicDeformd,
    RandomGeodesics,
    kernels,
)
from tests.transforms.helpers import (
    KEYS,
    check_inverse,
    deform,
    dice,
    interior,
    least_jacobian,
    noise,
    oblique,
    ruled,
    ruler,
    same,
    values,
    with_ruler,
)

pytestmark = [pytest.mark.filterwarnings("ignore:.*so as not to fold"), pytest.mark.slow]
STILL = {"t_range": (0, 0)}


def stripes(axis, shape=(48, 48)):
    return MetaTensor(torch.from_numpy(np.indices(shape)[axis] // 8 % 2).float()[None])


def shifts(image, seed=0, detail=1.0):
    transform = deform("image", RandomGeodesics(), seed, detail=detail, **STILL)
    return transform.deformation_of(transform({"image": image})["image"]).displacement()


@pytest.mark.parametrize("detail", [1, 3])
def test_it_never_folds_and_is_inverted(any_model, scan, detail):
    image = scan["image"]
    for seed in range(6):
        transform = with_ruler(any_model, seed, detail=detail, rotate_range=[0.2] * 3)
        shown = transform(ruled(scan))["ruler"]
        assert least_jacobian(shown, image) > 0
        check_inverse(transform.deformation_of(shown), image)


def test_it_leaves_the_models_own_draw_as_it_was(any_model, scan):
    plain, faint, full = (with_ruler(any_model, detail=detail)(ruled(scan))["ruler"] for detail in (0, 1e-4, 1))
    inside = interior(plain, scan["image"], 1) & interior(full, scan["image"])
    assert (values(faint) - values(plain))[:, inside].abs().max() < 0.01
    assert (values(full) - values(plain))[:, inside].abs().max() > 1


def test_the_flow_follows_the_draw():
    def drawn(t, detail):
        transform = deform("image", RandomGeodesics(magnitude=0.05), t_range=(t, t), detail=detail)
        return transform.deformation_of(transform({"image": MetaTensor(torch.zeros(1, 96, 96))})["image"])

    points = noise(200, 2) * 60 + 18
    expected = drawn(0, 1).map_points(drawn(1, 0).map_points(points))
    assert (drawn(1, 1).map_points(points) - expected).norm(dim=1).mean() < 0.1


@pytest.mark.parametrize("axis", [0, 1])
def test_what_an_edge_adds_is_across_it(axis):
    added = torch.stack([shifts(stripes(axis), seed) - shifts(stripes(axis) * 0, seed) for seed in range(5)])
    spread = added.square().mean((0, 2, 3)).sqrt()
    assert spread[axis] > 5 * spread[1 - axis] > 0


def test_a_thin_wall_gets_thicker_and_thinner():
    radius = np.hypot(*(np.indices((64, 64)) - 31.5))
    ring = MetaTensor(torch.from_numpy(np.abs(radius - 20) < 2.5).float()[None])

    def widths(image):
        return ndimage.distance_transform_edt(values(image)[0] > 0.5).max()

    coarse, fine = (
        np.mean([widths(deform("image", None, seed, detail=detail)({"image": ring})["image"]) for seed in range(10)])
        for detail in (0, 1)
    )
    assert fine > 1.2 * coarse


def test_neither_the_unit_of_intensity_nor_that_of_length_matters():
    image = MetaTensor(torch.from_numpy(ndimage.gaussian_filter(noise(1, 30, 24, 20), 2)), oblique())
    expected, small = (
        shifts(image),
        MetaTensor(values(image), torch.diag(torch.tensor([0.01] * 3 + [1])).double() @ oblique()),
    )
    assert expected.abs().max() > 1
    for scaled in (image * 1e-12, image * 3e4 - 1024, (image * 3e4).to(torch.int16)):
        torch.testing.assert_close(shifts(scaled), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(shifts(small) * 100, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("value", [0.0, 1e6 / 3, torch.nan])
def test_an_image_without_edges_only_wavers(value):
    found = shifts(MetaTensor(torch.full((1, 40, 40), value)))
    torch.testing.assert_close(found, shifts(MetaTensor(torch.zeros(1, 40, 40))))
    assert 0.3 < found.square().mean().sqrt() < 0.7


def test_labels_follow_the_image_and_do_not_steer_it(scan, model):
    labelled = {**scan, "copy": scan["label"]}
    out = deform(["label", "image", "copy"], model, detail=1, mode={"copy": "bilinear"})(labelled)
    assert same(out["image"], deform("image", model, detail=1)(scan)["image"])
    pure = values(out["copy"]) == values(out["copy"]).round()
    assert (values(out["copy"]) == values(out["label"]))[pure].float().mean() > 0.999
    assert dice(out["label"], deform(model=model)(scan)["label"]) < 0.98


def test_a_key_on_another_grid_gets_the_same_map(scan, model):
    image = scan["image"]
    halved = ruler(
        MetaTensor(values(image)[:, ::2, ::2, ::2], image.affine @ torch.diag(torch.tensor([2.0, 2, 2, 1])).double())
    )
    options = {"mode": "bilinear", "detail": 1}
    out = deform(["image", "whole", "half"], model, **options)({"image": image, "whole": ruler(image), "half": halved})
    inside = interior(out["half"], halved)
    assert (values(out["whole"])[:, ::2, ::2, ::2] - values(out["half"]))[:, inside].abs().max() < 0.01


def test_a_patch_is_centred_on_its_class(scan, model):
    patches = deform(KEYS, model, kind=RandGeodesicCropd, spatial_size=9, neg=0, num_samples=30, detail=1)(scan)
    assert np.mean([patch["label"][0, 4, 4, 4] > 0 for patch in patches]) == 1


def test_patches_batches_and_lent_appearance_have_it(scan, model, files):
    def results(detail):
        lending = {"unlabelled": files[1:], "appearance_prob": 1}
        yield deform(KEYS, model, kind=RandGeodesicCropd, spatial_size=16, detail=detail)(scan)[0]["label"]
        yield deform(KEYS, model, kind=RandGeodesicBatchd, detail=detail)(list_data_collate([scan]))["label"][0]
        yield deform(KEYS, model, kind=RandGeodesicAppearanced, detail=detail, **lending)(scan)["label"]

    for coarse, fine in zip(results(0), results(1), strict=True):
        assert 0.3 < dice(coarse, fine) < 0.98


def test_a_thin_slab_stays_in_view():
    image = MetaTensor(noise(1, 96, 96, 3))
    assert shifts(image)[2].abs().max() < 0.5 < shifts(image)[0].abs().max()


def test_a_skipped_sample_has_none(scan, model):
    assert same(deform(model=model, prob=0, detail=1)(scan)["image"], scan["image"])


def test_a_flow_that_would_fold_is_weakened_and_counted():
    model = RandomGeodesics()
    transform = deform("image", model, detail=5, **STILL)
    with pytest.warns(UserWarning, match="Lower detail"):
        results = [transform({"image": stripes(0)})["image"] for _ in range(20)]
    assert not any(same(result, stripes(0)) for result in results)
    assert (model.folds.draws, model.folds.weakened, model.folds.shortened) == (20, 20, 0)


def discs(side):
    radius = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) / side
    return MetaTensor(torch.from_numpy((radius < 0.35) * 1.0 + (radius < 0.2)).float()[None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_point_returns_through_squeezed_cells(dtype):
    points = (noise(2, 5000) * 255).to(dtype)
    for seed in range(8):
        transform = deform("image", None, seed, detail=3)
        pull = transform.deformation_of(transform({"image": discs(256)})["image"]).pull
        pull = pull._replace(displacement=pull.displacement.to(dtype))
        assert (kernels.map_points(pull, kernels.map_points(pull.inverse(), points)) - points).abs().max() < 0.1


def test_a_hot_spot_does_not_stop_other_edges():
    plain, hot = discs(128), discs(128)
    hot[0, 3:7, 3:7] = 1e5
    usual, beside = ((shifts(image) - shifts(plain * 0))[:, 20:, 20:].square().mean().sqrt() for image in (plain, hot))
    assert beside > 0.8 * usual > 0.3


def test_the_edges_are_those_of_the_moved_image_in_any_channel():
    image = torch.zeros(2, 96, 96)
    image[1, 20:] = 1
    moving = {"translate_range": [(50, 50)], "detail": 1, **STILL}

    def shown(content, seed):
        transform = deform("image", None, seed, **moving)
        return transform.deformation_of(transform({"image": MetaTensor(content)})["image"]).displacement()[0]

    added = torch.stack([(shown(image, seed) - shown(image * 0, seed)).abs().mean(1) for seed in range(10)])
    assert 1 < (added.amax(1) > 0).sum() < 9
    assert abs(added.mean(0).argmax() - 70) < 4


def test_the_lattice_of_a_large_output_is_bounded():
    transform = deform("image", None, detail=1, spatial_size=60)
    out = transform({"image": MetaTensor(noise(1, 20, 20, 20))})["image"]
    assert transform.deformation_of(out).pull.displacement[0].numel() <= 2**18


@pytest.mark.parametrize("detail", [-1, np.nan, np.inf, "1", (0, 1)])
def test_a_bad_strength_is_refused(detail):
    for build in (lambda: RandGeodesicDeformd(KEYS, detail=detail), lambda: JointSettings(detail=detail)):
        with pytest.raises(ValueError, match="detail must be"):
            build()


def test_labels_alone_are_refused():
    with pytest.raises(ValueError, match="has the mode 'bilinear'"):
        RandGeodesicDeformd("label", detail=1)
    with pytest.raises(ValueError, match="has the mode 'bilinear'"):
        deform(detail=1, allow_missing_keys=True)({"label": stripes(0)})
