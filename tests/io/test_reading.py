import gzip
import re
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from monai.transforms import LoadImage, Orientation
from PIL import Image

from monai_geoaug.geometry import Grid
from monai_geoaug.io import MAX_VOXELS, read_image


def assert_reads_as_monai(path):
    ours, theirs = read_image(path), LoadImage(ensure_channel_first=True)(path)
    np.testing.assert_array_equal(ours.numpy().astype("float32"), theirs.numpy())
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-5)
    assert ours.meta["filename_or_obj"] == theirs.meta["filename_or_obj"]
    for key in {"original_affine", "spatial_shape", "original_channel_dim"} & theirs.meta.keys():
        np.testing.assert_allclose(ours.meta[key], theirs.meta[key], atol=1e-5)
    return ours


@pytest.mark.parametrize(
    "name", ["example_ct_sm.nii.gz", "example_seg.nii.gz", "t2.nii.gz", "example4d.nii.gz", "brain1_image.nrrd"]
)
def test_real_files_read_as_monai_reads_them(data_dir, name):
    assert_reads_as_monai(data_dir / "awkward" / name)


def assert_same_world_as_monai(folder):
    upright = Orientation("RAS", labels=None)
    ours, theirs = (
        upright(read_image(folder).float()),
        upright(LoadImage("PydicomReader", ensure_channel_first=True)(folder)),
    )
    assert Grid.of(ours).matches(Grid.of(theirs))
    assert torch.equal(ours.as_tensor(), theirs.as_tensor())


def test_real_dicom_is_in_monais_world(data_dir):
    assert_same_world_as_monai(data_dir / "awkward" / "example_ct_dicom")


def test_dicom_ignores_other_files(series):
    folder = series("a série")
    assert_same_world_as_monai(folder)
    (folder / "README").write_text("notes")
    assert read_image(folder).shape == (1, 24, 32, 5)


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 1), (9, 8, 7), (9, 8, 7, 1), (9, 8, 7, 3)])
def test_nifti_shapes(nifti, noise, shape):
    assert assert_reads_as_monai(nifti("a b é.nii.gz", noise(*shape), np.diag([2, 3, 4, 1]))).dtype == torch.int16


def test_big_endian_nifti(tmp_path, noise, oblique):
    array = noise()
    nibabel.Nifti1Image(array, oblique, nibabel.Nifti1Header(endianness=">"), dtype="i2").to_filename(
        tmp_path / "a.nii"
    )
    np.testing.assert_array_equal(assert_reads_as_monai(tmp_path / "a.nii")[0], array)


@pytest.mark.parametrize("scale", [1, 2])
def test_disagreeing_qform_and_sform(tmp_path, noise, oblique, scale):
    image = nibabel.Nifti1Image(noise(), None)
    image.header.set_qform(np.diag([0.8 * scale, 1.5, 3, 1]), 1)
    image.header.set_sform(oblique, 2)
    image.to_filename(tmp_path / "a.nii")
    assert_reads_as_monai(tmp_path / "a.nii")


@pytest.mark.parametrize("dtype", ["float16", ">i2", ">f4", "uint16", "bool"])
def test_npy(tmp_path, noise, dtype):
    array = noise(dtype=dtype)
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_image(tmp_path / "a.npy").numpy(), array[None])


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.hdr"])
def test_itk_formats_keep_the_world(itk_file, noise, oblique, name):
    array = noise()
    image = read_image(itk_file(f"é {name}", array))
    np.testing.assert_array_equal(image.numpy(), array[None])
    np.testing.assert_allclose(image.affine, oblique, atol=1e-5)


def test_mha_reads_as_monai_reads_it(tmp_path, itk_file, noise):
    pytest.importorskip("itk")
    assert_reads_as_monai(itk_file("a.mha"))
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise(9, 8, 3, dtype="float32"), True), tmp_path / "b.mha")
    assert_reads_as_monai(tmp_path / "b.mha")


@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("RGB", "a.JPG")])
def test_pictures(tmp_path, noise, mode, name):
    Image.fromarray(noise(9, 8, 3, dtype="uint8")).convert(mode).save(tmp_path / name)
    assert assert_reads_as_monai(tmp_path / name).shape == (len(mode), 8, 9)


def test_a_list_of_files_is_channels(nifti):
    assert len(assert_reads_as_monai([nifti("a.nii"), nifti("b.nii")])) == 2
    with pytest.raises(ValueError, match=r"a\.nii and .*c\.nii .* differ"):
        read_image([nifti("a.nii"), nifti("c.nii", affine=np.eye(4))])


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gone\.nii"):
        read_image(tmp_path / "gone.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mha", "a.nrrd", "a.png", "a.npy", "a.dcm", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"not an image" * 50], ids=["empty", "text"])
def test_unreadable_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot read .*{re.escape(name)}"):
        read_image(tmp_path / name)


def halve(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: len(content) // 2])


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.hdr"])
@pytest.mark.parametrize("compress", [False, True])
def test_truncated_file(tmp_path, itk_file, noise, name, compress):
    path = itk_file(name, noise(20, 20, 20), compress)
    halve(max(tmp_path.glob("a.*"), key=lambda part: part.stat().st_size))
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*(truncated|ended before)"):
        read_image(path)


def test_truncated_picture_and_array(tmp_path, noise):
    Image.fromarray(noise(64, 64, dtype="uint8")).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", noise())
    for path in (tmp_path / "a.png", tmp_path / "a.npy"):
        halve(path)
        with pytest.raises(ValueError, match=f"{path.name}.*truncated"):
            read_image(path)


def test_dicom_with_a_missing_slice(series):
    folder = series("ct")
    (folder / "IM2").unlink()
    with pytest.raises(ValueError, match=r"ct: .*missing.*IM1 and IM3 are 4 mm apart"):
        read_image(folder)


@pytest.mark.parametrize("damage", [halve, lambda path: path.write_bytes(b"")])
def test_dicom_with_a_damaged_last_slice(series, damage):
    folder = series("ct")
    damage(folder / "IM4")
    with pytest.raises(ValueError, match=r"ct: .*truncated"):
        read_image(folder)


def test_two_series_in_one_folder(series):
    folder = series("ct")
    shutil.copy(series("other") / "IM0", folder / "extra")
    with pytest.raises(ValueError, match="2 readable DICOM series"):
        read_image(folder)


@pytest.mark.parametrize(("side", "cause"), [(30000, "limit"), (2000, "truncated")])
def test_a_huge_nifti_header_is_refused(tmp_path, side, cause):
    header = nibabel.Nifti1Header()
    header.set_data_shape((side,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    with pytest.raises(ValueError, match=f"a.nii.gz.*{cause}"):
        read_image(tmp_path / "a.nii.gz")


def test_other_huge_headers_are_refused(tmp_path):
    (tmp_path / "a.mha").write_text(
        "NDims = 3\nDimSize = 4096 4096 4096\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    )
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (4096,) * 3})
    for name in ("a.mha", "a.npy"):
        with pytest.raises(ValueError, match=f"{name}.*{MAX_VOXELS:,}"):
            read_image(tmp_path / name)
