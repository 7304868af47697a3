"""Ordinary but awkward scans, through the transforms."""

import pytest
import torch
from monai import transforms as mt

from monai_geoaug import RandGeodesicCropd
from tests.transforms.helpers import deform, dice, same, values

AWKWARD = {
    "dicom": {"image": "example_ct_dicom", "label": "example_seg_dicom.nii.gz"},
    "ct": {"image": "example_ct_sm.nii.gz", "label": "example_seg.nii.gz"},
    "nrrd": {"image": "brain1_image.nrrd", "label": "brain1_label.nrrd"},
    "oblique": {"image": "t2.nii.gz"},
    "4d": {"image": "example4d.nii.gz"},
}


@pytest.fixture(scope="module", params=AWKWARD)
def awkward(request, data_dir):
    def read(name):
        options = {"reader": "PydicomReader", "force": True} if name.endswith("dicom") else {}
        return mt.LoadImage(ensure_channel_first=True, **options)(data_dir / "awkward" / name)

    return {key: read(name) for key, name in AWKWARD[request.param].items()}


def test_scan_is_deformed_and_restored(awkward):
    transform = deform(list(awkward), t_range=(1.5, 1.5))
    out = transform(awkward)
    back = transform.inverse(out)
    for key, image in awkward.items():
        assert out[key].shape == image.shape
        assert torch.equal(out[key].affine, image.affine)
        assert image.min() <= out[key].min() <= out[key].max() <= image.max()
    assert (back["image"] - awkward["image"]).abs().mean() < 0.5 * (out["image"] - awkward["image"]).abs().mean()
    if "label" in awkward:
        assert torch.isin(values(out["label"]), values(awkward["label"]).unique()).all()
        assert dice(back["label"], awkward["label"]) > 0.85


def test_keys_move_alike_whichever_way_their_axes_run(awkward):
    key, orient = list(awkward)[-1], mt.Orientation("LPS", labels=None)
    out = deform(["image", "seg", "mask"])({**awkward, "seg": awkward[key], "mask": orient(awkward[key])})
    assert not same(out["seg"], awkward[key])
    assert (orient(out["seg"]) == out["mask"]).float().mean() > 0.999


def test_patches_are_cut(awkward):
    (patch,) = deform(list(awkward), kind=RandGeodesicCropd, spatial_size=(32, 32, 8), neg=0)(awkward)
    assert patch["image"].shape[1:] == (32, 32, 8)
    assert "label" not in patch or patch["label"][0, 16, 16, 4] > 0
