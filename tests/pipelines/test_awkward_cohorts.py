"""Fits on small cohorts made from each awkward scan, kept in its own format and read back by ``LoadImaged``."""

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor

from monai_geoaug import GeodesicSubspace, PlacementError, RandGeodesicDeformd, RandomGeodesics
from monai_geoaug.io import read_image
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.io.writing import output_suffix, write_like

pytestmark = pytest.mark.slow

SCANS = [
    {"image": "example_ct_dicom", "label": "example_seg_dicom.nii.gz"},
    {"image": "example_ct_sm.nii.gz", "label": "example_seg.nii.gz"},
    {"image": "brain1_image.nrrd", "label": "brain1_label.nrrd"},
    {"image": "t2.nii.gz"},
    {"image": "example4d.nii.gz"},
]


@pytest.mark.filterwarnings("ignore:.*nvImageCodec")
@pytest.mark.parametrize("names", SCANS, ids=lambda names: names["image"])
def test_a_fit_undoes_the_variation_that_was_planted(data_dir, tmp_path, names):
    original = {key: data_dir / "awkward" / name for key, name in names.items()}
    volumes, cohort = {key: read_image(path).float() for key, path in original.items()}, [original]
    # The DICOM series' label is stored the other way up, under a true header.
    options = {"label_affine": "own"} if "dicom" in names["image"] else {}
    for n in range(2):
        change = RandomGeodesics(magnitude=0.015).sample(volumes["image"], np.random.RandomState(n), t_range=(1, 1))
        cohort.append({key: tmp_path / f"{key} é {n}{output_suffix(path)}" for key, path in original.items()})
        for key, volume in volumes.items():
            write_like(
                change(volume, "label", **options) if key == "label" else change(volume), original[key], cohort[-1][key]
            )
    model = GeodesicSubspace.fit(cohort, progress=False, **options)
    source, target = (read_image(item["image"]).float() for item in cohort[1:])
    reached = model.towards(source, target)(source)
    assert (reached - target).abs().mean() < 0.7 * (source - target).abs().mean()
    keys = list(names)
    loaded = mt.Compose([mt.LoadImaged(keys), mt.EnsureChannelFirstd(keys)])(cohort[1])
    assert not torch.equal(RandGeodesicDeformd(keys, model, 1.0, **options)(loaded)["image"], loaded["image"])


def test_one_slice_volumes_are_fitted_in_2d():
    cohort = [
        MetaTensor((image := phantom(seed, (48, 40))["image"]).as_tensor()[..., None], image.affine)
        for seed in range(4)
    ]
    model = GeodesicSubspace.fit(cohort, progress=False)
    deformed = RandGeodesicDeformd("image", model, 1.0, t_range=(1, 1))({"image": cohort[0]})["image"]
    assert model.dims == 2
    assert deformed.shape == (1, 48, 40, 1)
    assert not torch.equal(deformed, cohort[0])


def test_the_registered_channel_is_saved_and_a_mismatch_is_an_error(tmp_path):
    def scan(seed):
        image = phantom(seed, (48, 40))["image"]
        noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(seed))
        return MetaTensor(torch.cat([noise, image.as_tensor()]), image.affine)

    GeodesicSubspace.fit([scan(seed) for seed in range(4)], channel=1, progress=False).save(
        tmp_path / "model.safetensors"
    )
    model = RandGeodesicDeformd("image", tmp_path / "model.safetensors").model
    assert model.tie(scan(9)).score > 0.7
    with pytest.raises(PlacementError, match="unclear which to register"):
        model.tie(scan(9)[1:])
