"""A scan that the model has never seen needs no other step, and never ends a run."""

import pickle
import warnings

import nibabel
import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, MetaTensor, list_data_collate

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicTTAInferer,
    PlacementError,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    Tie,
)
from monai_geoaug.models.fitted import FittedModel
from tests.transforms.helpers import KEYS, deform, dice, noise, same, values

pytestmark = pytest.mark.slow


@pytest.fixture
def registrations(monkeypatch):
    listed, register = [], FittedModel.register
    monkeypatch.setattr(FittedModel, "register", lambda *given, **how: listed.append(1) or register(*given, **how))
    return listed


@pytest.fixture(scope="module")
def static(files, tmp_path_factory):
    """Noise in a file that has a phantom's header."""
    scan, path = nibabel.load(files[0]["image"]), tmp_path_factory.mktemp("noise") / "static.nii"
    nibabel.save(nibabel.Nifti1Image(noise(*scan.shape).numpy(), scan.affine), path)
    return {"image": str(path), "label": files[0]["label"]}


def test_an_unseen_scan_is_registered_once_and_whole_whatever_comes_first(unseen_files, model, load, registrations):
    scan = load(unseen_files[0])
    expected = deform(model=model, t_range=(1, 1))(GeodesicAlignd(KEYS, model)(scan))
    transform, patch = (
        deform(model=model, t_range=(1, 1)),
        mt.Compose([mt.Flipd(KEYS, 1), mt.SpatialCropd(KEYS, (9, 20, 12), 16)]),
    )
    found = transform(patch(mt.ScaleIntensityd("image")(scan)))
    assert dice(found["label"][:, 4:-4, 4:-4, 4:-4], patch(expected)["label"][:, 4:-4, 4:-4, 4:-4]) > 0.99
    assert dice(transform.set_random_state(0)(scan)["label"], expected["label"]) > 0.999
    assert len(registrations) == 2


def test_a_scan_in_memory_is_registered_once(unseen_files, model, load, registrations):
    scan = {key: MetaTensor(values(image), image.affine) for key, image in load(unseen_files[0]).items()}
    transform = deform(model=model, t_range=(1, 1))
    assert all(0.3 < dice(transform(scan)["label"], scan["label"]) < 0.98 for _ in range(3))
    assert len(registrations) == 1


@pytest.mark.parametrize("start", ["fork", "forkserver"])
def test_workers_share_their_ties_with_later_epochs(unseen_files, model, load, registrations, start):
    transform = deform(model=model)
    dataset = Dataset(unseen_files * 2, mt.Compose([load, transform]))
    assert len(list(DataLoader(dataset, num_workers=2, timeout=200, multiprocessing_context=start))) == 4
    for item in unseen_files:
        transform(load(item))
    assert len(transform._cache._places) == 2
    assert transform._cache._size() < 2.1 * model.member(0).to_tensor().nbytes
    assert not registrations
    assert not pickle.loads(pickle.dumps(transform))._cache._size()


def test_labels_alone_are_not_registered(unseen_files, model, load):
    with pytest.raises(PlacementError, match="together with their image"):
        deform("label", model)({"label": load(unseen_files[0])["label"]})


@pytest.mark.parametrize("name", ["model", "pairwise_model"])
def test_a_scan_that_does_not_register_gets_random_geodesics(static, scan, load, name, request):
    model, sample = pickle.loads(pickle.dumps(request.getfixturevalue(name))), load(static)
    with pytest.warns(UserWarning, match=r"static\.nii.*random geodesics") as caught:  # noqa: PT031
        outs = [deform(model=model)(sample), deform(model=model)(aligned := GeodesicAlignd(KEYS, model)(sample))]
        (patch,) = deform(model=model, kind=RandGeodesicCropd, spatial_size=8)(sample)
    assert len(caught) == 1
    assert Tie.from_tensor(aligned["geodesic_tie"]).failed
    assert all(torch.allclose(out["image"], deform()(sample)["image"], atol=1e-3) for out in outs)
    assert patch["image"].shape == (1, 8, 8, 8)
    batch = list_data_collate([aligned, GeodesicAlignd(KEYS, model)(scan)])
    assert deform(model=model, kind=RandGeodesicBatchd)(batch)["image"].shape == batch["image"].shape


def test_on_failure_may_raise(static, model, load):
    sample = load(static)
    with warnings.catch_warnings(action="ignore"):
        aligned = GeodesicAlignd(KEYS, model)(sample)
    inferer = GeodesicTTAInferer(model, activation=None, on_failure="raise")
    for call in (
        lambda: deform(model=model, on_failure="raise")(sample),
        lambda: deform(model=model, on_failure="raise")(aligned),
        lambda: GeodesicAlignd(KEYS, model, on_failure="raise")(sample),
        lambda: inferer(sample["image"][None], torch.clone),
        lambda: model.tie_all([static["image"]]),
    ):
        with pytest.raises(PlacementError, match=r"static\.nii cannot be placed"):
            call()
    with pytest.raises(ValueError, match="on_failure"):
        deform(on_failure="skip")


def test_a_prediction_flags_the_scans_that_did_not_register(static, scan, model, load):
    inferer = GeodesicTTAInferer(pickle.loads(pickle.dumps(model)), activation=None, num_samples=2)
    batch = list_data_collate([scan, load(static)])["image"]
    with pytest.warns(UserWarning, match="static"):
        assert inferer.predict(batch, torch.clone).failed.tolist() == [False, True]


def test_a_blank_patch_without_a_file_does_not_stop_a_run(scan, model):
    blank = MetaTensor(torch.zeros(1, 8, 8, 8), scan["image"].affine)
    with pytest.warns(UserWarning, match="random geodesics"):
        assert same(deform("image", pickle.loads(pickle.dumps(model)))({"image": blank})["image"], blank)


def test_a_pretrained_model_takes_one_line(real_files, load):
    scan = load(real_files("ixi-head", "validation")[0])
    transform, patch = deform(model="brain-t1", t_range=(1, 1)), mt.CenterSpatialCropd(KEYS, 48)
    expected = patch(transform(GeodesicAlignd(KEYS, "brain-t1")(scan)))["label"][:, 8:-8, 8:-8, 8:-8]
    assert dice(transform.set_random_state(0)(patch(scan))["label"][:, 8:-8, 8:-8, 8:-8], expected) > 0.99
    assert dice(patch(scan)["label"][:, 8:-8, 8:-8, 8:-8], expected) < 0.9
