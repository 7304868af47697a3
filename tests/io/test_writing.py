import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from PIL import Image

from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.io import atomic_path, read_image
from monai_geoaug.io.writing import output_suffix, write_field, write_like
from monai_geoaug.kernels import LatticeMap


def test_atomic_path_replaces_with_a_normal_file(tmp_path):
    path, plain = tmp_path / "new" / "a.nii.gz", tmp_path / "plain"
    plain.touch()
    with atomic_path(path) as temporary:
        assert (temporary.parent, temporary.suffixes) == (path.parent, path.suffixes)
        temporary.write_text("new")
        temporary.chmod(0o600)
        assert not path.exists()
    assert (path.read_text(), path.stat().st_mode) == ("new", plain.stat().st_mode)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def fail():
        with atomic_path(tmp_path / "a") as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        fail()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("endianness", "<>")
@pytest.mark.parametrize("shape", [(9, 8, 7), (9, 8, 7, 2)])
def test_nifti_keeps_its_header_and_scaling(tmp_path, noise, oblique, shape, endianness):
    raw = noise(*shape)
    image = nibabel.Nifti1Image(raw, None, nibabel.Nifti1Header(endianness=endianness), dtype="int16")
    image.header.set_qform(np.diag([2, 2, 2, 1]), 1)
    image.header.set_sform(oblique, 4)
    image.header.set_slope_inter(0.25, -1024)
    image.to_filename(tmp_path / "a.nii")
    write_like(read_image(tmp_path / "a.nii").float().flip(1), tmp_path / "a.nii", tmp_path / "b.nii")
    assert (tmp_path / "b.nii").read_bytes()[:352] == (tmp_path / "a.nii").read_bytes()[:352]
    np.testing.assert_array_equal(nibabel.load(tmp_path / "b.nii").dataobj.get_unscaled(), raw[::-1])


def test_integers_are_rounded_and_saturated(tmp_path, nifti):
    original = nifti("a.nii", np.zeros((2, 2, 1), "uint8"))
    write_like(torch.tensor([-5, 0.9, 7.2, 300]).view(1, 2, 2, 1), original, tmp_path / "b.nii")
    assert read_image(tmp_path / "b.nii").numpy().ravel().tolist() == [0, 1, 7, 255]


def assert_round_trip(original, path):
    image = read_image(original)
    write_like(image.float().flip(1), original, path)
    written = read_image(path)
    assert written.dtype == image.dtype
    np.testing.assert_array_equal(written.numpy(), image.numpy()[:, ::-1])
    assert Grid.of(written).matches(Grid.of(image))


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.hdr", "a.nii.gz"])
@pytest.mark.parametrize("suffix", [None, ".nii.gz", ".nrrd"])
def test_volumes(tmp_path, itk_file, name, suffix):
    assert_round_trip(itk_file(name), tmp_path / f"b é{suffix or output_suffix(name)}")


def test_channels_dicom_and_arrays(tmp_path, nifti, noise, series):
    assert_round_trip(nifti("a.nii", noise(9, 8, 7, 2)), tmp_path / "b.mha")
    assert_round_trip(tmp_path / "b.mha", tmp_path / "c.nii")
    assert_round_trip(series("ct"), tmp_path / f"ct{output_suffix(tmp_path / 'ct')}")
    np.save(tmp_path / "a.npy", noise(dtype="float16"))
    assert_round_trip(tmp_path / "a.npy", tmp_path / "b.npy")


@pytest.mark.parametrize("name", ["example4d.nii.gz", "example_seg.nii.gz", "brain1_label.nrrd"])
def test_real_files(tmp_path, data_dir, name):
    assert_round_trip(data_dir / "awkward" / name, tmp_path / name)


@pytest.mark.parametrize(("mode", "name"), [("1", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("RGB", "a.jpg")])
def test_pictures(tmp_path, noise, mode, name):
    Image.fromarray(noise(9, 8, 3, dtype="uint8")).convert(mode).save(tmp_path / name)
    assert_round_trip(tmp_path / name, tmp_path / f"b{output_suffix(name)}")
    with Image.open(tmp_path / name) as original, Image.open(tmp_path / "b.png") as written:
        assert (written.mode, written.getpalette()) == (mode, original.getpalette())


@pytest.mark.parametrize(("name", "side"), [("b.nii", 6), ("b.mhd", 7), ("b.png", 7)])
def test_what_cannot_be_written(tmp_path, nifti, name, side):
    with pytest.raises(ValueError, match="annot"):
        write_like(torch.zeros(1, 9, 8, side), nifti("a.nii"), tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["a.nii"]


@pytest.mark.parametrize("dims", [2, 3])
def test_itk_reproduces_the_warp_from_the_written_field(tmp_path, nifti, noise, oblique, dims):
    path = nifti("a.nii", noise(*(12, 13, 14)[:dims], dtype="float32"), oblique if dims == 3 else np.diag([2, 3, 1, 1]))
    image = read_image(path)
    grid = Grid.of(image)
    lattice = grid.resized((4,) * dims)
    shifts = 0.1 * torch.randn(dims, *lattice.shape, generator=torch.Generator().manual_seed(0))
    deformation = Deformation(LatticeMap(lattice.world_to_voxel, shifts, lattice.voxel_to_world), grid, grid)
    write_field(deformation, tmp_path / "field.nii.gz")
    assert nibabel.load(tmp_path / "field.nii.gz").header["intent_code"] == 1007
    transform = SimpleITK.DisplacementFieldTransform(SimpleITK.ReadImage(tmp_path / "field.nii.gz"))
    theirs = SimpleITK.GetArrayFromImage(SimpleITK.Resample(SimpleITK.ReadImage(path), transform)).T
    inside = (slice(2, -2),) * dims
    np.testing.assert_allclose(deformation(image).numpy()[0][inside], theirs[inside], atol=0.01)
