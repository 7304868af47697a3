import pickle

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, set_track_meta
from monai.transforms import Compose, EnsureChannelFirstd, Flipd, LoadImaged, NormalizeIntensityd, Spacingd

import monai_geoaug
from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    PlacementError,
    RandGeodesicAppearanced,
    RandGeodesicDeformd,
    RegistrationSettings,
    ShapeStatistics,
    kernels,
)
from monai_geoaug.io.phantoms import phantom

KEYS = ["image", "label"]


def lending(model, unlabelled, keys=KEYS, **options):
    options = {"appearance_prob": 1, **options}
    return RandGeodesicAppearanced(keys, model, 1, unlabelled=unlabelled, **options).set_random_state(0)


def likeness(left, right):
    return np.corrcoef(np.ravel(left), np.ravel(right))[0, 1]


def marked(sample):
    """The scan with a second channel that shows its class 2, by which to see where its anatomy went."""
    image = torch.cat([sample["image"], (sample["label"] == 2).float()])
    return {**sample, "image": MetaTensor(image.as_tensor(), meta=sample["image"].meta)}


def test_the_aliases_are_exported():
    assert monai_geoaug.RandGeodesicAppearanceD is monai_geoaug.RandGeodesicAppearanceDict is RandGeodesicAppearanced


def test_labels_move_as_in_a_plain_deformation_and_the_image_changes(model, files, scan):
    before = scan["image"].clone()
    result = lending(model, files[1:])(scan)
    plain = RandGeodesicDeformd(KEYS, model, 1).set_random_state(0)(scan)
    assert torch.equal(result["label"], plain["label"])
    assert torch.equal(result["image"].affine, plain["image"].affine)
    assert 0.9 < likeness(result["image"], plain["image"]) < 0.999
    assert torch.equal(scan["image"], before)
    assert torch.equal(lending(model, files[1:], appearance_prob=0)(scan)["image"], plain["image"])


@pytest.mark.parametrize("name", ["model", "mgaug_model", "model_2d"])
def test_the_lent_anatomy_lies_under_the_labels(name, request, load):
    model, files = map(request.getfixturevalue, (name, "files_2d" if name == "model_2d" else "files"))
    donor, scan = marked(load(files[1])), marked(load(files[0]))
    transform = lending(model, [donor], mask=False, rescale=False, rotate_range=(0.3,) * 3, translate_range=(5, 5, 5))
    scan["image"][1] = 0
    for _ in range(3):
        result = transform(scan)
        lent, own = result["image"][1] > 0.5, result["label"][0] == 2
        assert 2 * (lent & own).sum() / (lent.sum() + own.sum()) > 0.8


def test_the_unlabelled_scan_is_resampled_once(model, files, load, monkeypatch):
    transform, sources, sample = lending(model, files[1:2]), [], kernels.sample
    monkeypatch.setattr(kernels, "sample", lambda source, points: sources.append(source) or sample(source, points))
    transform(load(files[0]))
    assert [torch.equal(source.values, load(files[1])["image"]) for source in sources] == [True]


def test_a_scan_that_lends_to_itself_is_only_deformed(model, files, scan):
    plain = RandGeodesicDeformd(KEYS, model, 1).set_random_state(0)(scan)
    assert likeness(lending(model, files[:1], mask=False)(scan)["image"], plain["image"]) > 0.995


def test_what_the_labelled_scan_lacks_is_masked(model, files, load, scan):
    donor = load(files[1])["image"]
    donor[:, 12:18, 14:20, 10:16] = 2 * donor.max()
    masked, bare = (lending(model, [donor], t_range=(0, 0), mask=mask)(scan)["image"] for mask in (True, False))
    assert bare.max() > 1.5 * scan["image"].max()
    assert masked.max() < 1.2 * scan["image"].max()
    assert not torch.equal(masked, scan["image"])


def test_intensities_take_the_samples_scale_unless_told_otherwise(model, files, load, scan):
    scan = NormalizeIntensityd("image")(scan)
    assert abs(lending(model, files[1:])(scan)["image"].mean()) < 0.5
    assert lending(model, files[1:], rescale=False)(scan)["image"].mean() > 20
    prepared = lending(model, files[1:], rescale=False, transform=Compose([load, NormalizeIntensityd("image")]))
    assert abs(prepared(scan)["image"].mean()) < 0.5


def test_the_samples_own_preprocessing_serves_with_or_without_labels(model, files):
    unlabelled = [files[1], {"image": files[2]["image"]}]
    for steps in ([LoadImaged(KEYS), EnsureChannelFirstd(KEYS)], [Flipd(KEYS, 0)]):
        assert len(lending(model, unlabelled, transform=Compose(steps)).unlabelled) == 2
    ignored = [{**files[1], "label": label} for label in ("missing.nii.gz", "benign", 3)]
    assert len(lending(model, ignored, transform=NormalizeIntensityd("image")).unlabelled) == 3


def test_the_statistics_of_a_pairwise_model_go_through_its_template():
    cohort = [phantom(seed, (28, 28))["image"] for seed in range(10)]
    settings = RegistrationSettings(evaluations=(2,))
    model = ShapeStatistics.of(GeodesicSubspace.fit(cohort, strategy="pairwise", settings=settings, progress=False))
    sample = GeodesicAlignd("image", model)({"image": cohort[0]})
    assert likeness(lending(model, cohort[1:2], "image", t_range=(0, 0))(sample)["image"], cohort[0]) > 0.8


def test_unseen_scans_lend_and_borrow_without_metadata(model, unseen_files, load):
    transform, steps = lending(model, unseen_files[1:], t_range=(0, 0), mask=False), [load, GeodesicAlignd(KEYS, model)]
    scan = Compose(steps)(unseen_files[0])
    expected = transform(scan)["image"]
    set_track_meta(False)
    result = transform({key: torch.as_tensor(value).as_subclass(torch.Tensor) for key, value in scan.items()})
    assert 0.9 < likeness(result["image"], scan["image"]) < 0.999
    assert likeness(result["image"], expected) > 0.9999


def test_it_follows_spacing_flips_and_an_output_size(model, files, scan):
    scan = Compose([Spacingd(KEYS, (2.5, 3, 4), mode=["bilinear", "nearest"]), Flipd(KEYS, 1)])(scan)
    result = lending(model, files[1:], mask=False, spatial_size=(24, 24, 16))(scan)
    plain = RandGeodesicDeformd(KEYS, model, 1, spatial_size=(24, 24, 16)).set_random_state(0)(scan)
    assert result["image"].shape == (1, 24, 24, 16)
    assert 0.85 < likeness(result["image"], plain["image"]) < 0.999


def test_integer_images_inversion_and_pickling(model, files, scan):
    scan["image"] = scan["image"].to(torch.int16)
    transform = lending(model, files[1:])
    copy = pickle.loads(pickle.dumps(transform))
    result = transform(scan)
    assert result["image"].dtype == torch.int16
    assert torch.equal(copy(scan)["image"], result["image"])
    assert (transform.inverse(result)["label"] == scan["label"]).float().mean() > 0.97


def test_scans_that_cannot_be_registered_are_left_out(model, files, tmp_path):
    noise = str(tmp_path / "noise.nii")
    values = np.random.default_rng(0).random((30, 34, 26), dtype=np.float32)
    nibabel.save(nibabel.Nifti1Image(values, np.diag([3.0, 3, 3, 1])), noise)
    with pytest.warns(UserWarning, match="1 of 2 unlabelled scans.*noise.nii"):
        assert lending(model, [files[1]["image"], noise]).unlabelled == [files[1]["image"]]
    with pytest.raises(PlacementError, match="None of the unlabelled scans"):
        lending(model, [noise])


def test_mistakes_are_named(model, pairwise_model, files, scan):
    for other in (None, pairwise_model):
        with pytest.raises(ValueError, match="strategy='atlas'"):
            lending(other, files)
    with pytest.raises(ValueError, match="image_key"):
        lending(model, files, ["label"])
    with pytest.raises(ValueError, match="appearance_prob"):
        lending(model, files, appearance_prob=2)
    with pytest.raises(TypeError, match="t_rnage"):
        lending(model, files, t_rnage=(0, 1))
    with pytest.raises(ValueError, match=r"1 channel.*sample has 2"):
        lending(model, files)(marked(scan))
    with pytest.raises(ValueError, match="is 2D"):
        lending(model, [phantom(0, (32, 32))["image"]])
