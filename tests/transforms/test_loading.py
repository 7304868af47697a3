"""Seeds, threads, caches, loader workers and bundles."""

import copy
import json
import pickle
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, ThreadDataLoader, decollate_batch
from torch.utils.data._utils import worker

import monai_geoaug
from monai_geoaug import GeodesicAlignd, PlacementError, RandGeodesicAppearanced, load_model
from tests.transforms.helpers import KEYS, deform, dice, distinct, noise, same

pytestmark = [pytest.mark.filterwarnings("ignore:This DataLoader will create"), pytest.mark.slow]


@pytest.fixture
def dataset(files, model, load):
    """One scan four times over, so that only the draws differ."""
    pipeline = mt.Compose([*load.transforms, deform(model=model)]).set_random_state(0)
    return CacheDataset([files[0]] * 4, pipeline, num_workers=1, progress=False)


def epochs(loader, count=2):
    return [batch["image"] for _ in range(count) for batch in loader]


def test_draws_come_from_the_transform_s_own_state_alone(scan, model):
    pipeline, runs = mt.Compose([deform(model=model, rotate_range=0.1)]), []
    states = torch.get_rng_state(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    for seed in (1, 1, 2):
        pipeline.set_random_state(seed)
        runs += [pipeline(scan)["image"] for _ in range(2)]
    assert same(runs[0], runs[2])
    assert same(runs[1], runs[3])
    assert distinct(runs) == 4
    assert torch.equal(torch.get_rng_state(), states[0])
    assert pickle.dumps(np.random.get_state()) == states[1]  # noqa: NPY002


def test_transform_takes_no_seed():
    with pytest.raises(TypeError, match="seed"):
        monai_geoaug.RandGeodesicDeformd(KEYS, seed=0)


def test_inverting_does_not_reseed(scan):
    transform, outs = deform(), []
    for _ in range(3):
        outs.append(transform(scan))
        transform.inverse(outs[-1])
    assert distinct(out["image"] for out in outs) == 3


def test_prob_is_how_often():
    image, transform = noise(1, 8, 8), deform("image", prob=0.3)
    assert sum(not same(transform({"image": image})["image"], image) for _ in range(300)) == pytest.approx(90, abs=25)


@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader], ids=["monai", "torch"])
def test_forked_workers_differ_and_repeat_when_seeded(dataset, loader):
    dataset[0]  # The parent has run the kernels before it forks.
    runs = []
    for _ in range(2):
        options = {"multiprocessing_context": "fork", "generator": torch.Generator().manual_seed(0)}
        runs.append(epochs(loader(dataset, num_workers=2, timeout=60, **options)))
    assert distinct(runs[0]) == 8
    assert all(map(same, *runs, strict=True))


def test_spawned_worker_s_results_differ_and_are_inverted_here(dataset, scan, model):
    expected = deform(model=model)(scan)["image"]
    options = {"multiprocessing_context": "spawn", "generator": torch.Generator().manual_seed(0)}
    (batch,) = DataLoader(dataset, batch_size=4, num_workers=1, timeout=120, **options)
    assert distinct(batch["image"]) == 4
    assert same(deform(model=model)(scan)["image"], expected)
    for item in decollate_batch(batch):
        assert dice(mt.Invertd("label", dataset.transform, "label")(item)["label"], scan["label"]) > 0.9


def test_sending_a_model_or_a_tie_to_a_worker_leaves_its_memory_in_place(scan, model):
    tie = model.tie(scan["image"])
    for sent in (model, tie):
        ForkingPickler.dumps(sent)
        assert not any(tensor.is_shared() for tensor in model.state().tensors.values())
    received = pickle.loads(pickle.dumps(tie))
    assert torch.equal(received.to_tensor(), tie.to_tensor())
    assert len(pickle.dumps(tie)) < 1.2 * tie.to_tensor().nbytes


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "use_thread_workers": True}])
def test_thread_loader_s_draws_differ(dataset, options, monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", None)  # Thread workers leave theirs behind.
    assert distinct(epochs(ThreadDataLoader(dataset, **options))) == 8


def test_threads_sharing_a_transform_keep_keys_and_records_together():
    transform = deform(mode="bilinear", prob=0.6)
    given = [noise(1, *shape) for shape in [(20, 24, 16), (30, 28), (12, 18, 26)] * 20]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda image: transform({"image": image, "label": image.clone()}), given))
    done = [out["label"].applied_operations[-1]["do_transforms"] for out in outs]
    assert all(same(out["image"], out["label"]) for out in outs)
    assert done == [not same(out["image"], image) for out, image in zip(outs, given, strict=True)]
    assert distinct(out["image"] for out in outs) == sum(done) + 3


def test_copies_share_the_model_and_continue_the_draws(scan, model):
    transform = deform(model=model)
    transform(scan)
    copied, pickled = copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))
    assert copied.model is model
    assert distinct(each(scan)["image"] for each in (transform, copied, pickled)) == 1
    assert not same(mt.Compose([transform])(scan, threading=True)["image"], scan["image"])


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_uncopied_cache_is_left_as_it_was(files, scan, model, load, prob):
    steps = [*load.transforms, GeodesicAlignd(KEYS, model), deform(model=model, prob=prob)]
    dataset = CacheDataset(files[:1], mt.Compose(steps), copy_cache=False, progress=False)
    assert [len(dataset[0]["image"].applied_operations) for _ in range(3)] == [1, 1, 1]
    assert same(dataset._cache[0]["image"], scan["image"])


def test_each_patch_of_a_multi_sample_crop_gets_its_own_draw(files, model, load):
    steps = [*load.transforms, mt.RandSpatialCropSamplesd(KEYS, (30, 34, 26), 3), deform(model=model)]
    (batch,) = DataLoader(Dataset(files[:1], mt.Compose(steps).set_random_state(0)))
    assert distinct(batch["image"]) == 3


@pytest.mark.parametrize("transform", [deform(device="cuda"), GeodesicAlignd(KEYS, device="cuda")])
def test_cuda_in_a_forked_worker_names_the_remedy(scan, transform, monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", types.SimpleNamespace(seed=0))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(RuntimeError, match=r"RandGeodesicBatchd.*spawn"):
        transform(scan)


def test_cpu_use_never_initialises_cuda(scan, model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was initialised."))
    transform = deform(model=model)
    assert transform.inverse(transform(GeodesicAlignd(KEYS, model)(scan)))["image"].is_cpu


def test_bundle_configuration(scan, model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    options = {"t_range": [0, 1], "mode": ["bilinear", "label"], "padding_mode": [-1024, "border"]}
    options |= {"rotate_range": [[0, 0.1], 0.2, None], "spatial_size": [24, 24, -1], "device": "cpu", "prob": 1}
    shared = {"keys": KEYS, "model": "@path"}
    config = {
        "path": str(tmp_path / "model.safetensors"),
        "align": {"_target_": "monai_geoaug.GeodesicAlignd", **shared},
        "deform": {"_target_": "monai_geoaug.RandGeodesicDeformd", **shared, **options},
        "crop": {"_target_": "monai_geoaug.RandGeodesicCropd", **shared, "spatial_size": [8, 8, 8], "num_samples": 2},
    }
    (tmp_path / "train.json").write_text(json.dumps(config))
    parser = ConfigParser()
    parser.read_config(tmp_path / "train.json")
    aligned = parser.get_parsed_content("align")(scan)
    out = parser.get_parsed_content("deform").set_random_state(0)(aligned)
    assert isinstance(out["image"], MetaTensor)
    assert same(out["image"], deform(model=model, **options)(aligned)["image"])
    assert [patch["label"].shape for patch in parser.get_parsed_content("crop")(aligned)] == [(1, 8, 8, 8)] * 2


@pytest.mark.parametrize("name", ["RandGeodesicDeform", "RandGeodesicCrop", "RandGeodesicBatch", "GeodesicAlign"])
def test_aliases(name):
    assert len({getattr(monai_geoaug, name + suffix) for suffix in ("d", "D", "Dict")}) == 1


def test_every_model_reaches_a_worker_as_the_same_bytes(any_model, scan, tmp_path):
    any_model.save(tmp_path / "model.safetensors")
    used, fresh = (load_model(tmp_path / "model.safetensors") for _ in range(2))
    expected = deform(model=used)(scan)["image"]
    assert pickle.dumps(used) == pickle.dumps(fresh)
    received = pickle.loads(ForkingPickler.dumps(any_model))
    assert received.fingerprint == any_model.fingerprint
    assert same(deform(model=received)(scan)["image"], expected)


def test_a_pairwise_model_leaves_behind_only_references_that_do_not_pickle(pairwise_model, files, unseen_files):
    assert pickle.loads(pickle.dumps(pairwise_model))._references is not None
    received = pickle.loads(pickle.dumps(pairwise_model.with_references(files, transform=lambda item: item)))
    with pytest.raises(PlacementError, match="with_references"):
        received.tie(unseen_files[0]["image"])


def test_hundreds_of_appearance_sources_reach_a_forkserver_worker(model_2d, files_2d, load):
    options = {"kind": RandGeodesicAppearanced, "unlabelled": files_2d * 38, "appearance_prob": 1}
    dataset = Dataset([load(files_2d[0])] * 2, mt.Compose([deform(model=model_2d, **options)]))
    (batch,) = DataLoader(dataset, batch_size=2, num_workers=1, timeout=120, multiprocessing_context="forkserver")
    assert distinct(batch["image"]) == 2


def test_a_bare_cuda_is_the_card_that_was_current(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert deform(device="cuda").device == torch.device("cuda:3")
