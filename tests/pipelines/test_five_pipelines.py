"""Miniatures of the pipelines that MONAI users start from, each with training and test-time augmentation."""

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, ThreadDataLoader, decollate_batch, set_track_meta
from monai.inferers import SlidingWindowInferer
from monai.losses import DiceLoss
from PIL import Image

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    GeodesicTTAInferer,
    RandGeodesicCropd,
    RandGeodesicDeformd,
    RandomGeodesics,
)
from monai_geoaug.io.phantoms import phantom

pytestmark = pytest.mark.slow

KEYS = ["image", "label"]
READ = [mt.LoadImaged(KEYS), mt.EnsureChannelFirstd(KEYS)]


def saved(path, values, affine):
    nibabel.save(nibabel.Nifti1Image(np.asarray(values), np.asarray(affine)), path)
    return str(path)


def dice(found, truth):
    found, truth = np.asarray(found, bool), np.asarray(truth, bool)
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def train_on(loader, channels, classes, **loss):
    """One epoch of a one-layer network, to show that batches are fit to learn from. Returns the last."""
    network = torch.nn.Conv3d(channels, classes, 1)
    for batch in loader:
        DiceLoss(**loss)(network(batch["image"]), batch["label"]).backward()
    assert 0 < network.weight.grad.abs().sum() < np.inf
    return batch


def with_oracle(inferer, batch, classes):
    """Test-time augmentation of a network that is always right: its input carries the answer in further channels."""
    answer = torch.cat([batch["label"] == value for value in classes], 1).float()
    count = batch["image"].shape[1]
    tie = inferer.model.tie(batch["image"][0])
    return inferer(torch.cat([batch["image"], answer], 1), lambda views: 20 * (views[:, count:] - 0.5), tie=tie)


@pytest.fixture(scope="module")
def abdomens(data_dir, tmp_path_factory):
    """Five patients made from one real CT, each with a length of the body of their own."""
    folder, awkward = tmp_path_factory.mktemp("abdomens"), data_dir / "awkward"
    real = mt.Compose(READ)({"image": awkward / "example_ct_sm.nii.gz", "label": awkward / "example_seg.nii.gz"})
    vary = RandGeodesicDeformd(KEYS, RandomGeodesics(magnitude=0.02), 1, scale_range=[0.08] * 3, padding_mode="border")
    files = []
    for n, (start, stop) in enumerate([(0, 30), (4, 30), (0, 24), (6, 27), (2, 28)]):
        patient = mt.SpatialCropd(KEYS, roi_slices=[slice(None), slice(None), slice(start, stop)])(
            vary.set_random_state(n)(real)
        )
        files.append(
            {key: saved(folder / f"{key}{n}.nii.gz", patient[key][0].short(), patient[key].affine) for key in KEYS}
        )
    return files


def test_spleen_ct(abdomens):
    prepare = [
        *READ,
        mt.LabelToMaskd("label", 1),
        mt.ScaleIntensityRanged("image", -57, 164, 0, 1, clip=True),
        mt.CropForegroundd(KEYS, "image"),
        mt.Orientationd(KEYS, "RAS", labels=None),
        mt.Spacingd(KEYS, (4, 4, 3), mode=("bilinear", "nearest")),
    ]
    model = GeodesicSubspace.fit(abdomens[:4], transform=mt.Compose(prepare), progress=False)
    crop = RandGeodesicCropd(
        KEYS, model, spatial_size=(32, 32, 16), label_key="label", neg=0, num_samples=2, image_key="image"
    )
    loader = DataLoader(
        CacheDataset(abdomens[:4], mt.Compose([*prepare, crop]), progress=False), batch_size=2, num_workers=2
    )
    batch = train_on(loader, 1, 2, to_onehot_y=True, softmax=True)
    assert batch["label"].flatten(1).amax(1).tolist() == [1] * 4
    (unseen,) = DataLoader(Dataset(abdomens[4:], mt.Compose(prepare)))
    inner, network = SlidingWindowInferer((48, 48, 16)), lambda images: torch.cat([0.3 - images, images - 0.3], 1) * 30
    fused = GeodesicTTAInferer(model, activation="softmax", num_samples=4, inferer=inner)(unseen["image"], network)
    assert dice(fused.argmax(1), unseen["image"][:, 0] > 0.3) > 0.9


def test_multi_organ_ct_in_hounsfield_units(abdomens):
    dataset = Dataset(abdomens, mt.Compose([*READ, mt.RandSpatialCropd(KEYS, (8, 8, 8))]))
    model = GeodesicSubspace.fit(torch.utils.data.Subset(dataset, range(4)), progress=False)
    assert model.contains(abdomens) == [True] * 4 + [False]
    augment = mt.Compose([*READ, mt.RandFlipd(KEYS, 0.5, 0), RandGeodesicDeformd(KEYS, model, 1.0)]).set_random_state(0)
    for item in abdomens[:4]:
        before, after = mt.Compose(READ)(item), augment(item)
        assert set(after["label"].unique().tolist()) <= set(before["label"].unique().tolist())
        assert after["image"][0, [0, -1], [0, -1]].median() < -950
        assert abs(after["image"][after["label"] == 5].mean() - before["image"][before["label"] == 5].mean()) < 6
    (unseen,) = DataLoader(Dataset(abdomens[4:], mt.Compose(READ)))
    organs = unseen["label"].unique().tolist()
    fused = with_oracle(GeodesicTTAInferer(model, activation="softmax", num_samples=3), unseen, organs)
    assert (torch.tensor(organs)[fused.argmax(1)] == unseen["label"][:, 0]).float().mean() > 0.99


@pytest.fixture(scope="module")
def tumours(tmp_path_factory):
    """Four channels last, and nested tumour classes at a different place in each patient."""
    folder, shape, files = tmp_path_factory.mktemp("tumours"), (36, 40, 32), []
    for n, centre in enumerate([(12, 14, 14), (23, 25, 18), (22, 13, 12), (13, 26, 19), (18, 19, 10)]):
        scan = phantom(n, shape, 4.0)["image"]
        distance = np.linalg.norm(np.indices(shape).T - centre, axis=-1).T
        label = np.select([distance < 2, distance < 3.2, distance < 4.5], [3, 2, 1]).astype(np.uint8)
        tissue = scan.numpy()[0] / scan.numpy().max()
        channels = np.stack(
            [
                tissue**power + (label > 0) * glow * (tissue > 0)
                for power, glow in ((1, 0.6), (2, 0), (0.5, 0.3), (1, -0.2))
            ],
            -1,
        )
        files.append(
            {
                key: saved(folder / f"{key}{n}.nii.gz", values, scan.affine)
                for key, values in zip(KEYS, (channels.astype("f4"), label), strict=True)
            }
        )
    return files


def test_multi_channel_multi_label_brain_tumour(tumours):
    prepare = [
        *READ,
        mt.Lambdad("label", lambda label: torch.cat([label >= 1, label >= 2, label >= 3]).float()),
        mt.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
    ]
    model = GeodesicSubspace.fit(tumours[:4], transform=mt.Compose(prepare), progress=False)
    loader = DataLoader(
        Dataset(tumours[:4], mt.Compose([*prepare, RandGeodesicDeformd(KEYS, model, 1.0)])), batch_size=4
    )
    label = train_on(loader, 4, 3, sigmoid=True)["label"]
    assert (label[:, 0] >= label[:, 1]).all()
    assert (label[:, 1] >= label[:, 2]).all()
    assert label[:, 2].flatten(1).any(1).all()
    (unseen,) = DataLoader(Dataset(tumours[4:], mt.Compose(prepare)))
    inferer = GeodesicTTAInferer(model, activation="sigmoid", num_samples=4)
    (fused,) = decollate_batch(with_oracle(inferer, unseen, [1]))
    assert dice(mt.AsDiscrete(threshold=0.5)(mt.Activations(sigmoid=True)(fused)), unseen["label"][0]) > 0.95
    with pytest.raises(ValueError, match=r"4 channel\(s\), but .* has 2"):
        model.tie(unseen["image"][0][:2])


def test_cached_fast_training_without_metadata(model, files, unseen_files):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prepare = [
        *READ,
        mt.ScaleIntensityd("image"),
        mt.FgBgToIndicesd("label"),
        GeodesicAlignd("image", model),
        mt.EnsureTyped(KEYS, device=device, track_meta=False),
    ]
    crop = RandGeodesicCropd(
        KEYS,
        model,
        spatial_size=16,
        num_samples=2,
        fg_indices_key="label_fg_indices",
        bg_indices_key="label_bg_indices",
    )
    train = CacheDataset(
        files,
        mt.Compose([*prepare, crop, mt.RandFlipd(KEYS, 0.5), mt.ToDeviced(KEYS, "cpu")]),
        copy_cache=False,
        progress=False,
    )
    validation = CacheDataset(unseen_files[:1], mt.Compose(prepare), progress=False)
    set_track_meta(False)
    batch = train_on(ThreadDataLoader(train, batch_size=3, num_workers=0), 1, 4, to_onehot_y=True, softmax=True)
    assert type(batch["image"]) is torch.Tensor
    assert batch["image"].shape == (6, 1, 16, 16, 16)
    (unseen,) = ThreadDataLoader(validation, num_workers=0)
    inferer = GeodesicTTAInferer(model, activation="sigmoid", num_samples=4)
    fused = inferer(unseen["image"], lambda images: (images - 0.2) * 50, tie=unseen["geodesic_tie"])
    assert dice(fused.cpu() > 0, unseen["image"].cpu() > 0.2) > 0.97


@pytest.mark.filterwarnings("ignore:.*registered poorly")
def test_2d_classification(data_dir, tmp_path):
    rows = np.loadtxt(data_dir / "mnist-5k" / "mnist_5k.csv.gz", np.uint8, delimiter=",", max_rows=2020)
    files = []
    for n in (*range(14), *range(500, 514), *range(2000, 2014)):
        Image.fromarray(rows[n, :-1].reshape(28, 28)).save(tmp_path / f"{n}.png")
        files.append({"image": str(tmp_path / f"{n}.png"), "label": int(rows[n, -1])})
    train, test = [item for n, item in enumerate(files) if n % 7], files[::7]
    with pytest.raises(ValueError, match="class_key"):
        GeodesicSubspace.fit(train)
    model = GeodesicSubspace.fit(train, class_key="label", max_scans=24, progress=False)
    assert all(6 <= len(rows) <= 8 for rows in model.fitted.targets)
    read = mt.Compose([mt.LoadImaged("image", ensure_channel_first=True), mt.ScaleIntensityd("image")])
    (plain,), (varied,) = (
        DataLoader(Dataset(train, steps), batch_size=36)
        for steps in (read, mt.Compose([read, RandGeodesicDeformd("image", model, 1.0)]).set_random_state(0))
    )
    means = torch.stack([plain["image"][plain["label"] == digit].as_tensor().mean(0) for digit in (0, 1, 4)])

    def nearest_mean(images):
        return -torch.cdist(torch.as_tensor(images).flatten(1), means.flatten(1))

    digits = torch.tensor([0, 1, 4])
    assert (varied["image"] - plain["image"]).abs().mean() > 0.03
    assert (digits[nearest_mean(varied["image"]).argmax(1)] == varied["label"]).float().mean() > 0.85
    (unseen,) = DataLoader(Dataset(test, read), batch_size=6)
    found = GeodesicTTAInferer(model, activation="softmax", num_samples=5).predict(unseen["image"], nearest_mean)
    assert (digits[found.labels[:, 0]] == unseen["label"]).sum() >= 5
    chosen = digits[[model.tie(image).group for image in unseen["image"]]]
    assert (chosen == unseen["label"]).sum() >= 5
