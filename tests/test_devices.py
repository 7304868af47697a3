"""The public calls as a GPU runs them: in Triton's interpreter, on the meta device, and with ``-m cuda`` on a card."""

import functools
import threading

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor, list_data_collate, set_track_meta

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    GeodesicTTAInferer,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    kernels,
)
from tests.kernels.backends import CARD, TRITON, AsOnACard, running, triton_kernels
from tests.transforms.helpers import KEYS, deform, dice, noise, same, values

CROP = {"kind": RandGeodesicCropd, "spatial_size": 16, "num_samples": 3}
INDICES = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
CALLS = {
    "deform": {},
    "affine": {"rotate_range": [0.2] * 3, "spatial_size": 24, "padding_mode": (-5, "reflection")},
    "sharpen": {"sharpen": True},
    "batch": {"kind": RandGeodesicBatchd},
    "half a batch": {"kind": RandGeodesicBatchd, "prob": 0.6},
    "crop": {**CROP, "image_key": "image"},
    "indexed crop": {**CROP, **INDICES},
    "unlabelled crop": {**CROP, "keys": "image"},
}
WHOLE = [call for call in CALLS if "crop" not in call]
GENTLE = {"t_range": (0.3, 0.6)}


@pytest.fixture(params=["lean", TRITON, CARD])
def device(request):
    """A context that gives a device. Without a card, the CPU stands in, with the kernels that a card would run."""
    return functools.partial(running, request.param)


def prepared(call, scan, model, device, *, metadata=True, **options):
    """The transform of one of ``CALLS``, and its input with the images on a device."""
    sample = GeodesicAlignd(KEYS, model)(scan)
    sample = mt.FgBgToIndicesd("label")(sample) if call == "indexed crop" else sample
    sample = sample if metadata else {key: values(item) for key, item in sample.items()}
    sample = list_data_collate([sample] * 3) if "batch" in call else sample
    set_track_meta(metadata)
    moved = {key: item if key == "geodesic_tie" else item.to(device) for key, item in sample.items()}
    return deform(model=model, **GENTLE, **CALLS[call], **options), moved


def results(out, key):
    return torch.stack([values(item[key]) for item in (out if isinstance(out, list) else [out])])


def test_the_stand_in_for_a_card_notices_what_it_should():
    host, away = torch.ones(2, 2), torch.ones(2, 2, device="meta")
    for fault in (lambda: host.to("meta"), lambda: away @ host, lambda: away[host.long()], lambda: away.copy_(host)):
        with AsOnACard(), pytest.raises(AssertionError):
            fault()


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", WHOLE)
def test_no_call_or_inverse_waits_or_mixes_devices(scan, model, call, metadata):
    transform, sample = prepared(call, scan, model, "meta", metadata=metadata)
    with AsOnACard():
        out = transform(sample)
        out = transform.inverse(out) if metadata else out
    assert all(results(out, key).is_meta for key in transform.keys)


@pytest.mark.parametrize("padding", ["border", "reflection", "zeros"])
@pytest.mark.parametrize("call", ["deform", "batch", "half a batch"])
def test_the_lean_path_takes_thirty_launches_at_most(scan, model, call, padding):
    transform, sample = prepared(call, scan, model, "meta", mode=("bilinear", "nearest"), padding_mode=padding)
    with AsOnACard() as forward:
        out = transform(sample)
    with AsOnACard() as back:
        transform.inverse(out)
    assert 10 < len(back.launches) <= len(forward.launches) <= 30


@pytest.mark.parametrize("call", ["deform", "half a batch"])
def test_the_lean_path_s_vote_takes_no_more_launches_for_more_voxels(scan, model, call):
    transform, sample = prepared(call, scan, model, "meta", spatial_size=(160, 192, 160))
    with AsOnACard() as card:
        transform(sample)
    assert 30 < len(card.launches) <= 110


@pytest.mark.parametrize(("place", "waits"), [("cpu", True), ("mps", True), ("cuda", False)])
def test_a_copy_waits_only_where_it_could_read_the_wrong_memory(place, waits):
    class Spy:
        def to(self, device, non_blocking):
            return not non_blocking

    assert kernels.transfer.on_device(Spy(), torch.device(place)) is waits


@pytest.mark.triton
@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", WHOLE)
def test_triton_takes_one_copy_one_launch_and_little_memory(scan, model, call, metadata, monkeypatch):
    cuda, tables = triton_kernels(), []
    monkeypatch.setattr(kernels, "_device_backend", lambda device: cuda)
    monkeypatch.setattr(type(cuda.warping.warp), "run", lambda kernel, table, *_, **__: tables.append(table))
    transform, sample = prepared(call, scan, model, "meta", metadata=metadata)
    sample["label"] = torch.cat([sample["label"]] * 14, -4)
    with AsOnACard() as card:
        out = transform(sample)
        assert (len(card.launches), len(tables)) == (1, 2 if call == "sharpen" else 1)
        if metadata:
            tables.clear()
            transform.inverse(out)
            assert (len(card.launches), len(tables)) == (2, 1)
    assert tables[0].nbytes < 1e6


def test_every_model_runs_on_the_meta_device(scan, any_model):
    with AsOnACard():
        out = deform(model=any_model, device="meta")({**scan, "image": scan["image"].half()})
    assert out["image"].is_meta
    assert out["image"].dtype == torch.float16
    assert out["image"].affine.is_cpu


def test_a_skipped_call_moves_the_images_and_never_waits(scan, model):
    with AsOnACard():
        out = deform(model=model, prob=0.0, device="meta", spatial_size=20)(scan)
    assert all(out[key].is_meta for key in KEYS)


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


@pytest.mark.parametrize("fusion", ["mean", "vote"])
def test_the_inferer_fuses_as_on_the_tuned_cpu_path(scan, model, device, fusion):
    def fused(place):
        options = {"num_samples": 3, "fusion": fusion, "views_per_batch": 2, "device": place}
        inferer = GeodesicTTAInferer(model, activation="softmax", **options)
        return inferer(image, lambda view, mask: torch.cat([view * 9, 3 - mask], 1), mask=scan["label"][None]).exp()

    image = (scan["image"] / float(scan["image"].max()))[None]
    expected = fused("cpu")
    with device() as place:
        torch.use_deterministic_algorithms(True)
        try:
            found = fused(place)
        finally:
            torch.use_deterministic_algorithms(False)
    assert found.device.type == place.type
    assert ((found.cpu() - expected).abs() > 0.01).float().mean() < 2e-3


def test_the_inferer_recognises_a_scan_in_memory_before_it_moves_it(files_2d, load):
    def network(batch):
        raise InterruptedError(batch.device.type)

    scans = [{"image": MetaTensor(values(scan["image"]), scan["image"].affine)} for scan in map(load, files_2d[:3])]
    inferer = GeodesicTTAInferer(GeodesicSubspace.fit(scans, progress=False), activation=None, device="meta")
    with pytest.raises(InterruptedError, match="meta"):  # There it could be neither hashed nor registered.
        inferer(scans[0]["image"][None], network)


def test_a_bare_cuda_is_the_card_that_was_current_when_the_inferer_was_built(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert GeodesicTTAInferer(activation=None, device="cuda").device == torch.device("cuda:3")
    assert GeodesicTTAInferer(activation=None, device="cuda:1").device == torch.device("cuda:1")


@pytest.mark.cuda
def test_a_card_runs_triton():
    assert kernels.probe.triton_kernels(torch.device("cuda", torch.cuda.current_device())) is triton_kernels()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("call", WHOLE)
def test_a_call_on_a_side_stream_never_synchronises(scan, model, call, metadata):
    transform, sample = prepared(call, scan, model, "cuda", metadata=metadata)
    expected = [transform(sample) for _ in range(5)]  # The first call may set things up.
    transform.set_random_state(0)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # The copies queue up, so a pinned buffer that was reused would show.
            outs = [transform(sample) for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(same(results(a, "image"), results(b, "image")) for a, b in zip(outs, expected, strict=True))


@pytest.mark.cuda
def test_a_one_hot_label_takes_no_memory_beyond_the_outputs():
    sample = {"image": torch.rand(1, 160, 192, 160, device="cuda"), "label": torch.ones(14, 160, 192, 160).cuda()}
    transform = deform(sharpen=True)
    transform(sample)
    torch.cuda.reset_peak_memory_stats()
    out = transform(sample)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 16e6
    assert out["label"].all()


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
