"""The code that runs on a GPU: checked on any machine through the meta device, and with ``-m cuda`` on a card."""

import contextlib
import threading
import warnings

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import list_data_collate, set_track_meta
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, RandGeodesicBatchd, RandGeodesicCropd, kernels
from monai_geoaug.models import placement, route
from monai_geoaug.transforms import crop
from tests.transforms.helpers import KEYS, deform, dice, noise, same, values

CROP = {"kind": RandGeodesicCropd, "spatial_size": 16, "num_samples": 3}
INDICES = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
CALLS = {
    "deform": {},
    "affine": {"rotate_range": [0.2] * 3, "spatial_size": 24, "padding_mode": (-5, "reflection")},
    "batch": {"kind": RandGeodesicBatchd},
    "crop": {**CROP, "image_key": "image"},
    "indexed crop": {**CROP, **INDICES},
    "unlabelled crop": {**CROP, "keys": "image"},
}
# A short draw needs no second try, which would wait for the device again.
GENTLE = {"t_range": (0.3, 0.6)}


@pytest.fixture(params=["plain cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """A context that gives a device. Without a card, the CPU stands in, with the kernels that a card would run."""

    @contextlib.contextmanager
    def chosen():
        with monkeypatch.context() as patch:
            if request.param != "cuda":
                patch.setattr(kernels, "_backend", lambda *tensors: kernels.plain)
            yield torch.device(request.param.split()[-1])

    return chosen


def prepared(call, scan, model, device, *, metadata=True):
    """The transform of one of ``CALLS``, and its input with the images on a device."""
    sample = GeodesicAlignd(KEYS, model)(scan)
    sample = mt.FgBgToIndicesd("label")(sample) if call == "indexed crop" else sample
    sample = sample if metadata else {key: values(item) for key, item in sample.items()}
    sample = list_data_collate([sample] * 3) if call == "batch" else sample
    set_track_meta(metadata)
    moved = {key: item if key == "geodesic_tie" else item.to(device) for key, item in sample.items()}
    return deform(model=model, **GENTLE, **CALLS[call]), moved


def results(out, key):
    return torch.stack([values(item[key]) for item in (out if isinstance(out, list) else [out])])


class AsOnACard(TorchDispatchMode):
    """Refuses what the meta device allows, but on a card would fail or wait."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = {tensor.device.type for tensor in tensors if tensor.ndim or not tensor.is_cpu}
        if function is torch.ops.aten._to_copy.default and tensors[0].is_cpu:
            assert kwargs.get("non_blocking") or kwargs.get("device") in (None, torch.device("cpu")), "a blocking copy"
        elif function is torch.ops.aten.copy_.default:
            assert len(places) < 2 or args[2:] == (True,), "a blocking copy"
        else:
            assert len(places) < 2, f"{function} mixes devices"
        return function(*args, **kwargs)


@pytest.fixture
def waits(monkeypatch, scan):
    """Answers what is fetched from the meta device, and lists those waits."""
    signature, listed = placement.signature(scan["image"], placement.grid_in(scan["image"], 3)), []

    def answer(tensor):
        if tensor.shape == signature.shape:
            return signature
        return torch.full(tensor.shape, 14.0 if tensor.dtype == torch.int64 else 0.0)  # A centre, or no fold.

    def fetch(tensors):
        listed.extend(["wait"] * any(tensor.is_meta for tensor in tensors))
        return [answer(tensor) if tensor.is_meta else tensor for tensor in tensors]

    monkeypatch.setattr(route, "fetch", fetch)
    monkeypatch.setattr(crop, "fetch", fetch)
    return listed


def test_the_stand_in_for_a_card_notices_what_it_should():
    host, away = torch.ones(2, 2), torch.ones(2, 2, device="meta")
    for fault in (lambda: host.to("meta"), lambda: away @ host, lambda: away[host.long()], lambda: away.copy_(host)):
        with AsOnACard(), pytest.raises(AssertionError):
            fault()


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_mixes_no_devices_and_waits_once(scan, model, waits, call, metadata):
    transform, sample = prepared(call, scan, model, "meta", metadata=metadata)
    with AsOnACard():
        out = transform(sample)
    assert all(results(out, key).is_meta for key in transform.keys)
    assert len(waits) == 1


def test_every_model_runs_on_the_meta_device(scan, any_model, waits):
    with AsOnACard():
        out = deform(model=any_model, device="meta")({**scan, "image": scan["image"].half()})
    assert out["image"].is_meta
    assert out["image"].dtype == torch.float16
    assert out["image"].affine.is_cpu
    assert len(waits) == 1


def test_a_skipped_call_moves_the_images_and_never_waits(scan, model, waits):
    with AsOnACard():
        out = deform(model=model, prob=0.0, device="meta", spatial_size=20)(scan)
    assert all(out[key].is_meta for key in KEYS)
    assert not waits


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_same_seed_gives_the_tuned_cpu_path_s_result(scan, model, device, call, metadata):
    transform, sample = prepared(call, scan, model, "cpu", metadata=metadata)
    expected = transform(sample)
    set_track_meta(True)
    with device() as place:
        transform, sample = prepared(call, scan, model, place, metadata=metadata)
        out = transform(sample)
    assert all(results(out, key).device.type == place.type for key in transform.keys)
    assert (results(out, "image").cpu() - results(expected, "image")).abs().max() < 2e-3 * scan["image"].max()
    assert (results(out, "label").cpu() == results(expected, "label")).float().mean() > 0.999


@pytest.mark.parametrize("options", [{}, CROP])
def test_detail_is_that_of_the_tuned_cpu_path(scan, model, device, options):
    expected = deform(model=model, detail=0.5, **GENTLE, **options)(scan)
    with device() as place:
        out = deform(model=model, detail=0.5, device=place, **GENTLE, **options)(scan)
    assert (results(out, "image").cpu() - results(expected, "image")).abs().max() < 2e-3 * scan["image"].max()


def test_every_model_deforms_and_inverts_as_on_the_tuned_cpu_path(scan, any_model, device):
    transform = deform(model=any_model)
    expected = transform.inverse(transform(scan))
    with device() as place:
        transform = deform(model=any_model, device=place)
        back = transform.inverse(transform(scan))
    assert back["label"].device.type == place.type
    assert dice(back["label"].cpu(), expected["label"]) > 0.99


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.uint16, torch.int64, torch.bool], ids=str
)
def test_coordinates_stay_in_float32_whatever_the_dtype_and_autocast(device, dtype):
    content = (noise(1, 600, 40) * (1 if dtype == torch.bool else 100)).round()
    expected = deform(padding_mode=1)(dict.fromkeys(KEYS, content))
    with device() as place, torch.autocast(place.type, dtype=torch.bfloat16 if place.type == "cpu" else torch.float16):
        out = deform(device=place, padding_mode=1)(dict.fromkeys(KEYS, content.to(dtype)))
    assert out["image"].dtype == out["label"].dtype == dtype
    assert ((out["image"].cpu().float() - expected["image"]).abs() > 0.6).float().mean() < 1e-3
    assert (out["label"].cpu().float() == expected["label"]).float().mean() > 0.995


def test_augmenting_beside_a_training_thread(scan, model, device):
    done, losses = threading.Event(), []

    def train(place):
        network = torch.nn.Conv3d(1, 4, 3).to(place)
        while not (done.is_set() and losses):
            loss = network(torch.ones(2, 1, 16, 16, 16, device=place)).square().mean()
            loss.backward()
            losses.append(loss.item())
            done.wait(0.005)

    expected = deform(model=model, seed=5)
    with device() as place:
        thread, transform = threading.Thread(target=train, args=[place]), deform(model=model, seed=5, device=place)
        thread.start()
        try:
            outs = [transform(scan) for _ in range(5)]
        finally:
            done.set()
            thread.join()
    assert np.isfinite(losses).all()
    assert all(dice(out["label"].cpu(), expected(scan)["label"]) > 0.999 for out in outs)


def test_keys_on_different_devices_stay_where_they_are(scan, model, device):
    expected = deform(model=model)(scan)
    with device() as place:
        out = deform(model=model)({**scan, "image": scan["image"].to(place)})
    assert (out["image"].device.type, out["label"].device.type) == (place.type, "cpu")
    assert dice(out["label"], expected["label"]) > 0.999


@pytest.mark.cuda
@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_synchronises_at_most_once(scan, model, call, metadata):
    transform, sample = prepared(call, scan, model, "cuda", metadata=metadata)
    expected = transform(sample)  # The first call with these draws may set things up.
    transform.set_random_state(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            out = transform(sample)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) <= 1
    assert same(results(out, "image"), results(expected, "image"))


@pytest.mark.cuda
def test_fit_and_tie_on_a_card(files, unseen_files, scan, model, load, tmp_path):
    fitted = GeodesicSubspace.fit(files, device="cuda", progress=False)
    fitted.save(tmp_path / "model.safetensors")
    expected = deform(model=model, t_range=(1, 1))(scan)["label"]
    assert dice(deform(model=tmp_path / "model.safetensors", t_range=(1, 1))(scan)["label"], expected) > 0.9
    unseen = load(unseen_files[0])
    aligned = [GeodesicAlignd(KEYS, model, device=place)(unseen) for place in ("cpu", "cuda")]
    assert aligned[1]["geodesic_tie"].is_cpu
    assert dice(*(deform(model=model, t_range=(1, 1))(sample)["label"] for sample in aligned)) > 0.9
