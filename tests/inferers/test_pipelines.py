"""The inferer among MONAI's other parts, and how it ties its input."""

import json

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, MetaTensor, list_data_collate, set_track_meta
from monai.engines import SupervisedEvaluator

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, GeodesicTTAInferer, PlacementError

pytestmark = pytest.mark.slow


class Threshold(torch.nn.Module):
    def __init__(self, dims=3):
        super().__init__()
        self.layer = (torch.nn.Conv3d if dims == 3 else torch.nn.Conv2d)(1, 2, 1)
        self.layer.weight.data = torch.tensor([-200.0, 200.0]).view_as(self.layer.weight)
        self.layer.bias.data = torch.tensor([40.0, -40.0])

    def forward(self, images):
        return self.layer(images)


def prepared(load, item):
    return transforms.ScaleIntensityd("image")(load(item))


@pytest.mark.parametrize("amp", [False, True])
def test_an_evaluator_from_a_bundle_saves_a_mask_on_the_files_own_grid(model, unseen_files, tmp_path, amp):
    model.save(tmp_path / "model.safetensors")
    config = {
        "inferer": {
            "_target_": "monai_geoaug.GeodesicTTAInferer",
            "model": str(tmp_path / "model.safetensors"),
            "activation": "softmax",
            "num_samples": 3,
            "t_range": [-0.5, 1],
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [32, 32, 32]},
        }
    }
    before = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "PSL", labels=None),
            transforms.Spacingd("image", 2.0),
            transforms.ScaleIntensityd("image"),
            transforms.CropForegroundd("image", "image", select_fn=lambda values: values > 0.1),
        ]
    )
    after = transforms.Compose(
        [
            transforms.Activationsd("pred", softmax=True),
            transforms.Invertd("pred", before, "image", nearest_interp=False),
            transforms.AsDiscreted("pred", argmax=True),
            transforms.SaveImaged("pred", output_dir=tmp_path, separate_folder=False, print_log=False),
        ]
    )
    loader = DataLoader(Dataset([{"image": unseen_files[0]["image"]}], before))
    inferer = ConfigParser(json.loads(json.dumps(config))).get_parsed_content("inferer")
    evaluator = SupervisedEvaluator(
        "cpu", loader, Threshold(), inferer=inferer, postprocessing=after, amp=amp and torch.cuda.is_available()
    )
    with torch.autocast("cpu", enabled=amp):
        evaluator.run()
    saved, original = nibabel.load(next(tmp_path.glob("*_trans.nii.gz"))), nibabel.load(unseen_files[0]["image"])
    np.testing.assert_allclose(saved.affine, original.affine, atol=1e-4)
    assert np.mean(saved.get_fdata() == (original.get_fdata() > 0.2 * original.get_fdata().max())) > 0.96


def test_autocast_and_inference_mode_leave_the_geometry_alone(model, load, unseen_files):
    image, inferer = load(unseen_files[0])["image"][None], GeodesicTTAInferer(model, activation=None, num_samples=3)
    expected = inferer(image, lambda views: views)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(inferer(image.clone(), lambda views: views), expected)


def test_without_metadata_a_tie_stands_in(model, load, files, unseen_files):
    items = [GeodesicAlignd("image", model)(prepared(load, item)) for item in (files[0], unseen_files[0])]
    batch, network = list_data_collate(items), Threshold()
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=3)
    expected, plain = inferer(batch["image"], network).as_tensor(), batch["image"].as_tensor()
    set_track_meta(False)
    assert (inferer(plain, network, tie=batch["geodesic_tie"]).exp() - expected.exp()).abs().mean() < 1e-3
    with pytest.raises(PlacementError, match=r"lost its affine.*tie="):
        inferer(plain, network)
    with pytest.raises(PlacementError, match="flipped"):
        inferer(plain.flip(2), network, tie=batch["geodesic_tie"])
    with pytest.raises(ValueError, match="1 tie"):
        inferer(plain, network, tie=batch["geodesic_tie"][0])


@pytest.mark.parametrize("strategy", ["atlas", "pairwise"])
def test_a_scans_own_labels_never_reach_its_views(load, files_2d, strategy):
    results = []
    for label in (files_2d[0]["label"], files_2d[5]["label"]):
        first = load(files_2d[0])
        first["label"] = MetaTensor(load({"label": label})["label"].as_tensor(), meta=first["label"].meta)
        model = GeodesicSubspace.fit([first, *files_2d[1:4]], strategy=strategy, progress=False)
        inferer, shown = GeodesicTTAInferer(model, activation=None, num_samples=3), []
        for tie in (None, model.tie(first["image"])):
            inferer(first["image"][None], lambda views, shown=shown: shown.append(views) or views, tie=tie)
        results.append((torch.cat(shown), model.tie(first["image"]).momenta))
    assert not torch.equal(results[0][1], results[1][1])
    assert torch.equal(results[0][0], results[1][0])


def test_scans_that_cannot_be_placed(model):
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=2, on_failure="raise")
    noise = torch.rand(1, 1, 30, 34, 26, generator=torch.Generator().manual_seed(0))
    with pytest.raises(PlacementError, match="other anatomy"):
        inferer(MetaTensor(noise, torch.diag(torch.tensor([3.0, 3, 3, 1]))), Threshold())
    with pytest.raises(PlacementError, match="is 3D, but"):
        inferer(noise[..., 0], Threshold(2))
