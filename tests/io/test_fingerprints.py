import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, LoadImage, RandSpatialCrop, Spacing

from monai_geoaug.io import Cohort, group_name, read_image
from monai_geoaug.io.fingerprints import of_id, of_path, of_voxels
from monai_geoaug.io.identity import fingerprints_of


def of_file(path):
    return next(fingerprints_of(read_image(path)))


def test_a_moved_file_is_recognised_after_spatial_transforms(tmp_path, nifti, noise):
    path = nifti("a/scan.nii", noise(64, 64, 64))
    fitted = of_path(path)
    moved = shutil.move(path, tmp_path / "renamed.nii")
    patch = Compose([LoadImage(ensure_channel_first=True), Spacing(4.0), RandSpatialCrop(4)])(moved)
    assert next(fingerprints_of(patch)) == fitted
    assert of_file(nifti("b/scan.nii", noise(64, 64, 64))) != fitted


def test_dicom_folders_and_channel_lists_match_what_monai_loads(tmp_path, series, nifti):
    folder, channels = series("a"), [nifti("a.nii"), nifti("b.nii")]
    cohort = Cohort([folder, series("b"), {"image": channels}, folder / "IM0"])
    identities = [cohort.file_fingerprint(n) for n in range(4)]
    assert len(set(identities)) == 4
    folder = shutil.move(folder, tmp_path / "moved")
    load, one = LoadImage("PydicomReader"), shutil.copy(folder / "IM0", tmp_path / "one.dcm")
    for n, image in ((0, load(folder)), (2, LoadImage()(channels)), (3, load(one))):
        assert next(fingerprints_of(image)) == identities[n]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mhd", "a.nhdr", "a.hdr"])
def test_scans_that_are_nearly_all_background_differ(itk_file, name):
    in_files, in_memory = set(), set()
    for n in range(4):
        array = np.zeros((80, 80, 60), "int16")
        array[40, 40 + n, 30] = 1
        in_files.add(of_file(itk_file(name, array)))
        in_memory.add(of_voxels(array[None]))
    assert len(in_files) == len(in_memory) == 4


def test_a_deleted_file_yields_nothing(nifti):
    image = read_image(nifti("a.nii"))
    Path(image.meta["filename_or_obj"]).unlink()
    assert list(fingerprints_of(image)) == [of_voxels(image)]


@pytest.mark.parametrize("shape", [(1, 8, 8), (2, 40, 50, 30)])
def test_voxels_are_recognised_in_any_dtype_and_memory_layout(noise, oblique, shape):
    array = noise(*shape)
    tensor = torch.tensor(array)
    same = [array, np.asfortranarray(array), array.astype(">f8"), tensor.bfloat16(), MetaTensor(tensor.half())]
    assert len({digest for image in same for digest in fingerprints_of(image)}) == 1
    others = [array, array[:, ::-1], array.reshape(shape[::-1]), MetaTensor(tensor, affine=torch.tensor(oblique))]
    assert len({digest for image in others for digest in fingerprints_of(image)}) == 4


def test_other_devices_are_not_read():
    assert list(fingerprints_of(torch.empty(1, 4, 4, device="meta"))) == []


def test_digests_stay_as_model_files_store_them(tmp_path):
    values = np.arange(400_000) * 7 % 251
    (tmp_path / "a").write_bytes(values.astype("uint8").tobytes())
    image = MetaTensor(values.reshape(1, 400, 1000), meta={"filename_or_obj": str(tmp_path / "a")})
    assert [of_id(3), *fingerprints_of(image)] == [
        "04bb13c1ea3ff61f28bc82b921b9e307",
        "fd3ec59bf593791416de1a7032a377d0",
        "462047aeec83621972dd616febd8031d",
    ]


def test_group_names():
    assert {group_name(value) for value in (3, 3.0, np.int64(3), np.float32(3), torch.tensor([3]), "3")} == {"3"}
    assert group_name(0.1) == group_name(torch.tensor(0.1))
    assert group_name(True) == group_name(torch.tensor(1))
