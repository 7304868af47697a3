"""What the inferer returns, against networks whose right answer is known."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from monai.inferers import SliceInferer, SlidingWindowInferer
from monai.transforms import Activations, AsDiscrete

from monai_geoaug import GeodesicTTAInferer, RandomGeodesics
from monai_geoaug.inferers import scores
from monai_geoaug.io.phantoms import phantom

LEVELS = torch.tensor([0.1, 0.45, 0.8])


def scaled(image):
    return image / float(image.max())


def pointwise(images, sharpness=60.0):
    """Softmax logits for the nearest of three intensities."""
    return -sharpness * (images[:, :1] - LEVELS.view(1, 3, *(1,) * (images.ndim - 2))) ** 2


def ramps(images):
    """Its input's other channels, which hold each voxel's own position."""
    return images[:, 1:]


def agreement(left, right):
    return float((left == right).float().mean())


@pytest.fixture
def batch(load, unseen_files):
    return list_data_collate([scaled(load(item)["image"]) for item in unseen_files])


@pytest.mark.parametrize("fusion", ["mean", "vote"])
@pytest.mark.parametrize("include_original", [True, False])
def test_a_pointwise_network_on_a_tight_real_crop_keeps_its_labels_up_to_the_faces(
    hippocampus_model, real_files, load, fusion, include_original
):
    image = scaled(load(real_files("hippocampus", "validation")[0])["image"])[None]
    inferer = GeodesicTTAInferer(
        hippocampus_model, activation="softmax", num_samples=6, fusion=fusion, include_original=include_original
    )
    found, plain = inferer.predict(image, pointwise), pointwise(image).argmax(1, keepdim=True)
    faces = torch.ones_like(plain, dtype=torch.bool)
    faces[..., 1:-1, 1:-1, 1:-1] = False
    assert agreement(found.labels, plain) > 0.95
    assert agreement(found.labels[faces], plain[faces]) > 0.94
    torch.testing.assert_close(found.probabilities.sum(1).as_tensor(), torch.ones(1, *image.shape[2:]))


@pytest.mark.parametrize("shape", [(30, 34, 26), (40, 36), (40, 1, 36)])
def test_every_voxel_comes_back_to_its_own_place(shape):
    image = phantom(0, [n for n in shape if n > 1])["image"].as_tensor().view(1, *shape)
    places = torch.stack(torch.meshgrid(*(torch.arange(float(n)) for n in shape), indexing="ij"))
    inferer = GeodesicTTAInferer(
        RandomGeodesics(magnitude=0.06), activation=None, num_samples=4, include_original=False
    )
    shown = []
    back = inferer(torch.cat([image, places])[None], lambda views: shown.append(views) or ramps(views))[0]
    assert (shown[-1][0, 1:] - places).abs().max() > 1
    assert (back - places).abs().mean() < 0.03
    assert (back - places).abs().max() < 0.7


def test_a_voxel_that_no_view_covers_takes_the_plain_prediction(batch):
    inferer = GeodesicTTAInferer(
        activation=None, num_samples=2, include_original=False, t_range=(0, 0), translate_range=[(30, 30)]
    )
    answers = iter([1.0, 5.0, 5.0])
    fused = inferer(batch, lambda views: torch.full_like(views, next(answers))).as_tensor()
    torch.testing.assert_close(fused[:, :, -10:], torch.ones_like(fused[:, :, -10:]))
    torch.testing.assert_close(fused[:, :, :-10], torch.full_like(fused[:, :, :-10], 5.0))


@pytest.mark.parametrize("thresholds", [(0.5,), (0.2, 0.5, 0.85)])
@pytest.mark.parametrize("gain", [30.0, 1e6, np.inf])
@pytest.mark.parametrize("fusion", ["mean", "vote"])
def test_sigmoid_networks_give_their_masks_through_the_usual_steps(thresholds, gain, fusion):
    image = scaled(phantom(1, (90, 80))["image"])[None]
    truth = image.as_tensor() > torch.tensor(thresholds).view(1, -1, 1, 1)
    inferer = GeodesicTTAInferer(activation="sigmoid", num_samples=5, fusion=fusion)

    def network(views):
        return (views - torch.tensor(thresholds).view(1, -1, 1, 1) - 1e-7) * gain

    logits = inferer(image, network)
    masks = AsDiscrete(threshold=0.5)(Activations(sigmoid=True)(logits[0])).as_tensor().bool()
    assert logits.isfinite().all()
    assert (2 * (masks & truth[0]).sum((1, 2)) / (masks.sum((1, 2)) + truth[0].sum((1, 2)))).min() > 0.93
    assert agreement(inferer.predict(image, network).labels[0].bool(), masks) > 0.9999


def test_scores_are_the_log_of_the_mean_softmax_and_a_vote_is_the_majority():
    logits = torch.tensor([[9.0, 0, 0], [0, 1, 0.5], [0, 1, 0.5]])
    image = phantom(0, (20, 20))["image"][None]
    for fusion, winner in (("mean", 0), ("vote", 1)):
        answers = iter(torch.cat([logits, logits])[:, None])
        inferer = GeodesicTTAInferer(activation="softmax", num_samples=3, fusion=fusion)
        fused, found = (call(image, lambda _, answers=answers: next(answers)) for call in (inferer, inferer.predict))
        assert found.labels.item() == fused.argmax() == winner
        assert found.volumes[0].tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]
        expected = logits.softmax(1).mean(0) if fusion == "mean" else torch.tensor([1, 2, 0]) / 3
        torch.testing.assert_close(fused[0].as_tensor().exp(), expected, atol=1e-3, rtol=0)


def test_infinite_logits_give_finite_scores(batch):
    fused = GeodesicTTAInferer(activation="softmax", num_samples=2)(
        batch, lambda views: torch.cat([views - 0.501, 0.501 - views], 1).half() * 1e9
    )
    assert fused.dtype == torch.float32
    assert fused.isfinite().all()
    assert agreement(fused.argmax(1), batch[:, 0] < 0.501) > 0.97


@pytest.mark.parametrize("activation", ["softmax", "sigmoid", None])
@pytest.mark.parametrize("fusion", ["mean", "vote"])
def test_chunks_of_classes_change_nothing(batch, monkeypatch, activation, fusion):
    inferer = GeodesicTTAInferer(activation=activation, num_samples=3, fusion=fusion)
    whole = inferer.predict(batch, lambda views: pointwise(views, 3) + 1)
    monkeypatch.setattr(scores, "_CHUNK_VALUES", 2 * batch[0].numel())
    torch.testing.assert_close(
        vars(inferer.predict(batch, lambda views: pointwise(views, 3) + 1)), vars(whole), atol=1e-3, rtol=1e-4
    )


def test_uncertainty_lies_on_boundaries_and_volumes_are_in_cubic_mm(batch):
    found = GeodesicTTAInferer(activation="softmax", num_samples=6).predict(batch, lambda views: pointwise(views, 600))
    plain = pointwise(batch.as_tensor()).argmax(1, keepdim=True).float()
    boundary = torch.max_pool3d(plain, 3, 1, 1) + torch.max_pool3d(-plain, 3, 1, 1) > 0
    assert found.uncertainty[boundary].mean() > 10 * found.uncertainty[~boundary].mean()
    assert found.volumes.shape == (2, 6, 3)
    torch.testing.assert_close(found.volumes[0, 0], plain[0].long().flatten().bincount() * 27.0)
    torch.testing.assert_close(found.volumes.sum(2), torch.full((2, 6), batch[0].numel() * 27.0))
    assert found.volume_spread.min() > 0
    assert (found.volume_spread / found.volumes.mean(1))[:, :2].max() < 0.05


def test_the_result_depends_on_the_seed_and_the_scan_alone(model, batch):
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=4)
    together = inferer(batch, pointwise)
    assert isinstance(together, MetaTensor)
    assert torch.equal(together.affine, batch.affine)
    assert torch.equal(inferer(batch[1][None], pointwise)[0], together[1])
    batched = GeodesicTTAInferer(model, activation="softmax", num_samples=4, views_per_batch=2)
    torch.testing.assert_close(batched(batch, pointwise), together)
    assert not torch.allclose(
        GeodesicTTAInferer(model, activation="softmax", num_samples=4, seed=1)(batch, pointwise), together
    )


@pytest.mark.parametrize(
    "inner", [SlidingWindowInferer((16, 16, 16), 4), SliceInferer(roi_size=(34, 26), sw_batch_size=8)]
)
def test_inner_inferers(batch, inner):
    expected = GeodesicTTAInferer(activation="softmax", num_samples=2)(batch, pointwise)
    found = GeodesicTTAInferer(activation="softmax", num_samples=2, inferer=inner)(batch, pointwise)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_tuples_and_dictionaries_keep_their_form_with_coarser_heads(batch):
    def network(views, shift):
        return {"fine": pointwise(views), "coarse": pointwise(torch.nn.functional.avg_pool3d(views, 2)) + shift}

    inferer = GeodesicTTAInferer(activation="softmax", num_samples=3)
    named = inferer(batch, network, 1.0)
    pair = inferer(batch, lambda views: tuple(network(views, 1.0).values()))
    assert isinstance(pair, tuple)
    torch.testing.assert_close(tuple(named[name] for name in ("fine", "coarse")), pair)
    assert agreement(named["coarse"].argmax(1), network(batch, 0)["coarse"].argmax(1)) > 0.93


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda views: pointwise(views)[..., ::2], r"returned the shape \(2, 3, 30, 34, 13\)"),
        (lambda views: pointwise(views)[:, 0], "returned the shape"),
        (lambda views: pointwise(views)[:1], "returned the shape"),
        (lambda views: pointwise(views) * torch.nan, "NaN"),
        (lambda views: views, "activation='sigmoid'"),
    ],
)
def test_bad_scores_name_their_fault(batch, network, message):
    with pytest.raises(ValueError, match=message):
        GeodesicTTAInferer(activation="softmax", num_samples=2)(batch, network)


def test_the_activation_is_required_and_checked():
    with pytest.raises(TypeError, match="activation"):
        GeodesicTTAInferer()
    with pytest.raises(ValueError, match="'softmax', 'sigmoid' or None"):
        GeodesicTTAInferer(activation="relu")


@pytest.mark.parametrize("classes", [1, 2])
def test_a_large_raw_score_has_only_one_vote(classes):
    answers = iter(torch.tensor([[1e5, 0], [0, 1], [0, 1]])[:, None, :classes])
    inferer = GeodesicTTAInferer(activation=None, num_samples=3, fusion="vote")
    shares = inferer(phantom(0, (20, 20))["image"][None], lambda _: next(answers))
    assert shares[0].tolist() == pytest.approx([1 / 3, 2 / 3][:classes], abs=1e-3)
