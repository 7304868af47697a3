"""A scan is tied to its model, or the call fails and says what to do."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor, PersistentDataset, list_data_collate, set_track_meta

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, PlacementError, RandomGeodesics, Tie
from monai_geoaug.io.phantoms import phantom
from tests.transforms.helpers import KEYS, deform, dice, like, noise, same, values

TIE = "geodesic_tie"


@pytest.fixture(scope="module")
def unseen(unseen_files, model, load):
    return GeodesicAlignd(KEYS, model)(load(unseen_files[0]))


@pytest.fixture(scope="module")
def in_memory():
    return [{**phantom(seed, (40, 36), 2.0), "id": f"case {seed}"} for seed in range(4)]


@pytest.fixture(scope="module")
def id_model(in_memory):
    return GeodesicSubspace.fit(in_memory, id_key="id", progress=False)


def bare(sample):
    return {key: values(item) if isinstance(item, MetaTensor) else item for key, item in sample.items()}


def test_alignment_changes_no_voxel_and_is_deterministic(unseen_files, unseen, model, load):
    scan, align = load(unseen_files[0]), GeodesicAlignd(KEYS, model)
    assert not isinstance(align, mt.RandomizableTrait)
    assert torch.equal(align(scan)[TIE], unseen[TIE])
    assert all(same(unseen[key], scan[key]) for key in KEYS)
    assert set(scan) == set(KEYS)
    assert 0.3 < dice(deform(model=model, t_range=(1, 1))(unseen)["label"], scan["label"]) < 0.98


def test_ties_are_plain_tensors_of_one_shape(scan, unseen, model):
    known = GeodesicAlignd(KEYS, model)(mt.CenterSpatialCropd(KEYS, 20)(scan))
    ties = list_data_collate([{TIE: known[TIE]}, {TIE: unseen[TIE]}])[TIE]
    assert type(ties) is torch.Tensor
    assert [Tie.from_tensor(tie).index for tie in ties] == [0, -1]
    assert torch.equal(Tie.from_tensor(ties[1]).to_tensor(), unseen[TIE])


def test_aligning_a_fitted_scan_changes_no_draw(scan, model):
    aligned = deform(model=model)(GeodesicAlignd(KEYS, model)(scan))
    assert torch.allclose(values(aligned["image"]), values(deform(model=model)(scan)["image"]), atol=0.2)


def test_alignment_takes_any_subset_of_keys(scan, model):
    align = GeodesicAlignd(["label", "image"], model, allow_missing_keys=True)
    assert align({"note": 1}) == {"note": 1}
    assert torch.equal(align({"image": scan["image"]})[TIE], align(scan)[TIE])


def test_moved_folder_is_recognised(files, scan, model, load, tmp_path):
    moved = {key: shutil.copy(path, tmp_path / f"déjà vu {key}.nii.gz") for key, path in files[0].items()}
    loaded = mt.ScaleIntensityd("image")(load(moved))
    assert same(deform(model=model)(loaded)["label"], deform(model=model)(scan)["label"])
    for path in moved.values():
        Path(path).unlink()
    assert model.look_up(loaded["image"]) is None


def test_another_file_of_the_same_name_is_not_confused(files, unseen_files, model, load, tmp_path):
    impostor = shutil.copy(unseen_files[0]["image"], tmp_path / Path(files[0]["image"]).name)
    assert model.look_up(load({"image": impostor})["image"]) is None


def test_label_alone_is_placed_by_the_image_beside_it(scan, model):
    out = deform("label", model)(scan)
    assert out["image"] is scan["image"]
    assert same(out["label"], deform(model=model)(scan)["label"])


def test_tie_of_another_model_is_refused(unseen, pairwise_model):
    with pytest.raises(PlacementError, match="another model"):
        deform(model=pairwise_model)(unseen)


@pytest.mark.parametrize(
    "damage", [lambda tie: tie.half(), lambda tie: tie[:-1], lambda tie: tie[None], torch.rand_like]
)
def test_damaged_tie_is_refused(unseen, model, damage):
    with pytest.raises(ValueError, match="as GeodesicAlignd leaves it"):
        deform(model=model)({**unseen, TIE: damage(unseen[TIE])})


def test_other_dimensionality_is_named(files_2d, model, load):
    for transform in (deform(model=model), GeodesicAlignd(KEYS, model)):
        with pytest.raises(PlacementError, match=r"model is 3D.*2D"):
            transform(load(files_2d[0]))


def test_other_anatomy_is_named(unseen_files, model, load):
    image = load(unseen_files[0])["image"]
    with pytest.raises(PlacementError, match="other anatomy"):
        GeodesicAlignd("image", model, on_failure="raise")({"image": like(image, noise(*image.shape))})


def test_transposed_image_is_refused_only_where_its_affine_matters(scan, model):
    transposed = mt.Transposed(KEYS, (0, 2, 1, 3))(scan)
    with pytest.raises(PlacementError, match="Orientationd"):
        deform(model=model)(transposed)
    assert deform()(transposed)["image"].shape == transposed["image"].shape


@pytest.mark.parametrize("after", [[], [mt.Flipd(KEYS, 0)]])
def test_no_affine_is_guessed_for_a_model_in_millimetres(scan, model, after):
    lost = mt.Compose([mt.ToNumpyd(KEYS), *after])(scan)
    with pytest.raises(PlacementError, match="GeodesicAlignd"):
        deform(model=model)(lost)
    with pytest.raises(PlacementError, match="lost its affine"):
        GeodesicAlignd(KEYS, model)(lost)


def test_overwritten_affine_is_refused(scan, model):
    for image in scan.values():
        image.affine[:3, 3] += 900
    with pytest.raises(PlacementError, match="outside the scan"):
        deform(model=model)(scan)


@pytest.mark.parametrize("track_meta", [False, True])
@pytest.mark.parametrize("name", ["random_model", "model"])
def test_disk_cache_hit_equals_its_miss(files, load, tmp_path, name, track_meta, request):
    if track_meta and "track_meta" not in inspect.signature(PersistentDataset).parameters:
        pytest.skip("needs MONAI 1.6")
    model = request.getfixturevalue(name)
    steps = [*load.transforms, mt.Spacingd(KEYS, 3.3, mode=("bilinear", "nearest")), GeodesicAlignd(KEYS, model)]
    pipeline = mt.Compose([*steps, deform(model=model, rotate_range=0.2)])
    options = {"track_meta": True, "weights_only": False} if track_meta else {}
    dataset, epochs = PersistentDataset(files[:1], pipeline, tmp_path, **options), []
    for _ in range(2):
        pipeline.set_random_state(3)
        epochs.append(dataset[0])
    assert ("filename_or_obj" in epochs[1]["image"].meta) == track_meta
    assert all(same(epochs[0][key], epochs[1][key]) for key in KEYS)


def test_disk_cache_without_alignment_names_the_cause(files, model, load, tmp_path):
    dataset = PersistentDataset(files[:1], mt.Compose([*load.transforms, deform(model=model)]), tmp_path)
    dataset[0]
    with pytest.raises(RuntimeError) as caught:
        dataset[0]
    assert "PersistentDataset" in str(caught.value.__cause__)


def test_id_recognises_a_scan_whatever_its_voxels(in_memory, id_model):
    expected = deform(model=id_model)(in_memory[1])
    changed = mt.Compose([mt.ScaleIntensityd("image"), mt.Flipd(KEYS, 0)])(in_memory[1])
    assert dice(values(deform(model=id_model)(changed)["label"]).flip(1), expected["label"]) > 0.999
    assert same(deform(model=id_model)(bare(in_memory[1]))["label"], expected["label"])
    renamed = {**changed, "id": None, "case": changed["id"]}
    assert same(deform(model=id_model, id_key="case")(renamed)["label"], deform(model=id_model)(changed)["label"])


@pytest.mark.parametrize("step", [mt.Flipd(KEYS, 0), mt.CenterSpatialCropd(KEYS, 30), mt.Resized(KEYS, (44, 40))])
def test_id_does_not_vouch_for_an_invented_affine(in_memory, id_model, step):
    with pytest.raises(PlacementError, match=r"no metadata|lost its affine"):
        deform(model=id_model)(step(bare(in_memory[1])))


def test_in_memory_scan_is_known_by_its_voxels_until_they_change(in_memory, id_model):
    scan = {key: in_memory[2][key] for key in KEYS}
    expected, flip = deform(model=id_model)(scan), mt.Flipd(KEYS, 1)
    assert same(expected["label"], deform(model=id_model)(in_memory[2])["label"])
    assert id_model.look_up(flip(scan)["image"]) is None
    out = deform(model=id_model)(flip(GeodesicAlignd(KEYS, id_model)(scan)))
    assert dice(flip(out)["label"], expected["label"]) > 0.999


def test_without_metadata_the_tie_gives_the_same_deformation(unseen, model):
    expected = deform(model=model)(unseen)
    set_track_meta(False)
    out = deform(model=model)(bare(unseen))
    assert type(out["image"]) is torch.Tensor
    assert all(same(out[key], expected[key]) for key in KEYS)


def spatial_steps():
    return [
        *(mt.RandFlipd(KEYS, 1.0, axes) for axes in (0, 1, 2, (0, 1), (0, 1, 2))),
        *(mt.Rotate90d(KEYS, k, axes) for k in (1, 2) for axes in ((0, 1), (0, 2))),
        mt.RandSpatialCropd(KEYS, 24),
        mt.SpatialPadd(KEYS, 130),
        mt.Lambdad(KEYS, lambda image: image.roll(image.shape[2] // 7, 2)),
        mt.Compose([mt.CenterScaleCropd(KEYS, 0.6), mt.Flipd(KEYS, 0)]),
    ]


def intensity_steps():
    return [
        mt.RandGaussianNoised("image", 1.0, std=0.1),
        mt.RandRicianNoised("image", 1.0, std=0.05),
        mt.RandGaussianSmoothd("image", prob=1.0),
        mt.RandGaussianSharpend("image", prob=1.0),
        mt.RandBiasFieldd("image", prob=1.0),
        mt.RandAdjustContrastd("image", 1.0, gamma=(0.5, 2.5)),
        mt.RandHistogramShiftd("image", prob=1.0),
        mt.RandGibbsNoised("image", 1.0, alpha=(0.0, 0.6)),
        mt.RandCoarseDropoutd("image", 4, 6, prob=1.0),
        mt.Compose([mt.NormalizeIntensityd("image"), mt.RandScaleIntensityd("image", 0.3, 1.0)]),
    ]


@pytest.fixture(scope="module", params=["phantom", "ixi-head", "ixi-deep-brain", "stripped"])
def tied(request, files, load):
    """A scan with its tie, whose signature is the same for every kind of model. Brains are nearly symmetric."""
    name = request.param.replace("stripped", "ixi-head")
    scan = load(files[0] if name == "phantom" else request.getfixturevalue("real_files")(name)[0])
    if request.param == "stripped":
        scan["image"] *= scan["label"] > 0
    return GeodesicAlignd(KEYS, RandomGeodesics())(mt.ScaleIntensityd("image")(scan))


@pytest.mark.parametrize("tracking", [False, True], ids=["switched off", "invented"])
def test_flips_and_crops_without_metadata_are_refused(tied, tracking):
    set_track_meta(tracking)
    for step in spatial_steps():
        with pytest.raises(PlacementError, match="after the geodesic transform"):
            deform()(step(bare(tied)))


def test_metadata_is_not_believed_once_it_is_no_longer_tracked(tied):
    set_track_meta(False)
    for step in spatial_steps():
        with pytest.raises(PlacementError):
            deform()(step(tied))


def test_intensity_changes_pass_and_hide_no_flip(tied):
    set_track_meta(False)
    transform = deform(t_range=(0, 0))
    for step in intensity_steps():
        changed = mt.Compose([step]).set_random_state(0)(bare(tied))
        assert same(transform(changed)["image"], changed["image"])
        for axis in range(3):
            with pytest.raises(PlacementError):
                transform(mt.Flipd(KEYS, axis)(changed))


def test_flip_of_a_fitted_brain_is_right_or_refused(real_files, hippocampus_model, load):
    scan, flip = GeodesicAlignd(KEYS, hippocampus_model)(load(real_files("hippocampus")[0])), mt.Flipd(KEYS, 0)
    expected = flip(deform(model=hippocampus_model)(scan))
    assert dice(deform(model=hippocampus_model)(flip(scan))["label"], expected["label"]) > 0.999
    set_track_meta(False)
    with pytest.raises(PlacementError):
        deform(model=hippocampus_model)(flip(scan))


def test_exactly_symmetric_image_passes():
    half = np.random.RandomState(0).rand(1, 12, 24).astype(np.float32)
    tied = bare(GeodesicAlignd("image")({"image": np.concatenate([half, half[:, ::-1]], 1)}))
    noisy = {**tied, "image": tied["image"] + 0.1 * noise(1, 24, 24)}
    assert same(deform("image", t_range=(0, 0))(noisy)["image"], noisy["image"])
