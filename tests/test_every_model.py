"""What every kind of model must do."""

import pickle

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, PersistentDataset, decollate_batch, list_data_collate, set_track_meta

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    MGAug,
    PlacementError,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    RandomGeodesics,
    load_model,
)
from tests.transforms.helpers import (
    KEYS,
    check_inverse,
    deform,
    dice,
    distinct,
    interior,
    least_jacobian,
    ruled,
    ruler,
    same,
    values,
    with_ruler,
    world,
)

pytestmark = pytest.mark.slow

ALL_T = (-1, 2)


def check_draws(model, scans, count):
    """No draw folds as it is applied, and each is undone to within the promised share of a voxel."""
    rng, rulers = np.random.RandomState(0), [ruler(scan) for scan in scans]
    for n in range(count):
        scan, straight = scans[n % len(scans)], rulers[n % len(scans)]
        t = (-1, 2)[n % 2] if n < 8 else rng.uniform(*ALL_T)
        deformation = model.sample(scan, rng, t_range=(t, t))
        shown = deformation(straight)
        assert least_jacobian(shown, scan) > 0
        if n < 8 or n % 10 == 0:
            check_inverse(deformation, scan)


@pytest.mark.filterwarnings("ignore:.*shortened so as not to fold")
def test_200_draws_never_fold_and_are_inverted(any_model, files, load):
    check_draws(any_model, [load(item)["image"] for item in files[:3]], 200)


@pytest.mark.filterwarnings("ignore:.*shortened so as not to fold")  # t goes beyond some models' own range.
@pytest.mark.parametrize("kind", ["random", "atlas", "pairwise", "mgaug"])
def test_200_draws_for_real_scans_never_fold_and_are_inverted(kind, real_files, load, request):
    files = real_files("hippocampus")[:4]
    model = {
        "random": RandomGeodesics,
        "atlas": lambda: request.getfixturevalue("hippocampus_model"),
        "pairwise": lambda: GeodesicSubspace.fit(files, strategy="pairwise", progress=False),
        "mgaug": lambda: MGAug.fit(files, progress=False),
    }[kind]()
    check_draws(model, [load(item)["image"] for item in files], 200)


def test_draws_for_whole_heads_never_fold_and_are_inverted(real_files, load):
    files = real_files("ixi-head")[:3]
    check_draws(GeodesicSubspace.fit(files, progress=False), [load(files[0])["image"]], 4)


def test_zero_strength_returns_the_input_exactly(any_model, scan):
    out = deform(model=any_model, t_range=(0, 0))(scan)
    assert all(same(out[key], scan[key]) for key in KEYS)


def test_slight_strength_moves_slightly(any_model, scan):
    shown = with_ruler(any_model, t_range=(1e-3, 1e-3))(ruled(scan))["ruler"]
    assert 0 < (values(shown) - world(scan["image"])).norm(dim=0)[interior(shown, scan["image"])].max() < 0.1


def test_saved_and_pickled_models_draw_the_same(any_model, scan, tmp_path):
    any_model.save(path := tmp_path / "model.safetensors")
    aligned = GeodesicAlignd(KEYS, any_model)(scan)
    assert load_model(path).fingerprint == any_model.fingerprint
    for given in (scan, aligned):
        expected = deform(model=any_model)(given)["image"]
        assert not same(expected, scan["image"])
        for copy in (path, pickle.loads(pickle.dumps(any_model))):
            assert same(deform(model=copy)(given)["image"], expected)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_cached_pipeline_with_workers_is_inverted(any_model, files, load):
    spacing = mt.Spacingd(KEYS, 2.5, mode=("bilinear", "nearest"))
    pipeline = mt.Compose([*load.transforms, spacing, mt.RandFlipd(KEYS, 0.5, 0), deform(model=any_model)])
    dataset = CacheDataset(files[:2] * 2, pipeline, progress=False)
    options = {"multiprocessing_context": "fork", "generator": torch.Generator().manual_seed(0), "timeout": 60}
    items = [
        item for batch in DataLoader(dataset, batch_size=2, num_workers=2, **options) for item in decollate_batch(batch)
    ]
    assert distinct(item["image"] for item in items) == 4
    for item, original in zip(items, files[:2] * 2, strict=True):
        assert item["label"].unique().tolist() == [0, 1, 2, 3]
        back = mt.Invertd("pred", pipeline, "image")({**item, "pred": item["label"]})["pred"]
        assert dice(back, load(original)["label"]) > 0.88


def test_flip_and_crop_commute_with_the_deformation(any_model, scan):
    steps = mt.Compose([mt.SpatialCropd(KEYS, roi_start=(2, 5, 0), roi_end=(25, 33, 20)), mt.Flipd(KEYS, 1)])
    first, before = steps(deform(model=any_model)(scan)), ruled(steps(scan))
    last = with_ruler(any_model)(before)
    assert (first["image"] - last["image"])[0][interior(last["ruler"], before["ruler"])].abs().max() < 1


def test_unseen_scan_is_aligned_and_cached_on_disk(any_model, unseen_files, load, tmp_path):
    pipeline = mt.Compose([*load.transforms, GeodesicAlignd(KEYS, any_model), deform(model=any_model)])
    dataset, epochs = PersistentDataset(unseen_files[:1], pipeline, tmp_path), []
    for _ in range(2):
        pipeline.set_random_state(0)
        epochs.append(dataset[0])
    assert all(same(epochs[0][key], epochs[1][key]) for key in KEYS)
    assert 0.3 < dice(epochs[0]["label"], load(unseen_files[0])["label"]) < 1


def test_flip_without_metadata_is_refused(any_model, scan):
    aligned = GeodesicAlignd(KEYS, any_model)(scan)
    set_track_meta(False)
    with pytest.raises(PlacementError, match="flipped"):
        deform(model=any_model)(mt.Flipd(KEYS, 0)(aligned))


def test_patches_and_batches(any_model, scan):
    patches = deform(model=any_model, kind=RandGeodesicCropd, spatial_size=12, neg=0, num_samples=3)(scan)
    assert all(patch["label"][0, 6, 6, 6] > 0 for patch in patches)
    batch = deform(model=any_model, kind=RandGeodesicBatchd)(list_data_collate([scan] * 3))
    assert distinct(batch["image"]) == 3
