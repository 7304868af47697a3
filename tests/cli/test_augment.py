import json
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from monai_geoaug.geometry import affine
from monai_geoaug.io import Cohort, list_items, read_image
from monai_geoaug.io.phantoms import phantom


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def voxels(path):
    return nibabel.load(path).get_fdata()


def save(path, values, to_world=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, np.diag([2.0, 2, 2, 1]) if to_world is None else to_world).to_filename(path)


def test_geometry_dtype_and_scaling_are_kept(run, files):
    image = nibabel.load(files[0]["image"])
    scaled = nibabel.Nifti1Image(image.get_fdata().astype(np.int16), image.affine)
    scaled.header.set_slope_inter(0.5, -100)
    scaled.to_filename("ct.nii")
    save("mask.nii.gz", voxels(files[0]["label"]).astype(np.uint16) * 1000, image.affine)
    run("augment random ct.nii --label mask.nii.gz -o out")
    run("augment random ct.nii --label mask.nii.gz -o same --t-range 0 0")
    for source, name in (("ct.nii", "images/ct_aug000.nii"), ("mask.nii.gz", "labels/ct_aug000.nii.gz")):
        old, new = nibabel.load(source), nibabel.load(f"out/{name}")
        assert new.get_data_dtype() == old.get_data_dtype()
        assert (new.dataobj.slope, new.dataobj.inter) == (old.dataobj.slope, old.dataobj.inter)
        assert np.array_equal(new.affine, old.affine)
        assert 0.8 < np.corrcoef(new.get_fdata().ravel(), old.get_fdata().ravel())[0, 1] < 0.999
        assert np.array_equal(voxels(f"same/{name}"), old.get_fdata())
    assert np.unique(voxels("out/labels/ct_aug000.nii.gz")).tolist() == [0, 1000, 2000, 3000]


def test_a_fill_value_is_for_the_image_alone(run):
    save("a.nii", np.random.default_rng(0).integers(1, 99, (20, 20, 20), np.int16))
    save("b.nii", np.ones((20, 20, 20), np.uint8))
    run("augment random a.nii --label b.nii -o out --padding-mode -1024 --t-range 2 2")
    outside = voxels("out/images/a_aug000.nii") == -1024
    assert outside.any()
    assert np.array_equal(voxels("out/labels/a_aug000.nii") == 0, outside)


def test_a_copy_depends_on_its_seed_and_name_alone(run, saved, scans, files):
    run(f"augment {saved} {scans} -o all -n 2")
    run(f"augment {saved} {files[3]['image']} -o one")
    run(f"augment {saved} {files[3]['image']} -o other --seed 1")
    name, everything = "images/phantom_003_aug000.nii.gz", contents("all")
    assert everything[name] == contents("one")[name] != contents("other")[name]
    assert len({content for path, content in everything.items() if path.startswith("images")}) == 12
    assert all("label" in item for item in list_items("all"))


def test_nothing_is_replaced_unless_asked(run, saved, scans):
    run(f"augment {saved} {scans} -o out --fields --t-range 1 1.5")
    Path("out/images/phantom_000_aug000.nii.gz").unlink()
    before = contents("out")
    assert "--overwrite" in run(f"augment {saved} {scans} -o out --seed 1", fails=True)
    assert contents("out") == before
    run(f"augment {saved} {scans} -o out --seed 1 --t-range 0.5 1 --overwrite")
    assert not set(contents("out").values()) & set(before.values()), "an earlier draw's label or field is left"


def test_inputs_are_never_replaced(run, files):
    Path("data/images").mkdir(parents=True)
    Path("link").symlink_to("data")
    for name in ("a", "a_aug000"):
        shutil.copy(files[0]["image"], f"data/images/{name}.nii.gz")
    before = contents("data")
    assert "one of the inputs" in run("augment random data -o link --overwrite", fails=True)
    assert contents("data") == before


@pytest.mark.parametrize("channels", [1, 2])
def test_nnunet_channels_stay_files_of_their_own(run, files, channels):
    values = voxels(files[0]["image"])
    for channel, dtype in enumerate([np.int16, np.float32][:channels]):
        save(f"raw/imagesTr/case_{channel:04d}.nii.gz", values.astype(dtype))
    save("raw/labelsTr/case.nii.gz", voxels(files[0]["label"]).astype(np.uint8))
    run("augment random raw -o out")
    names = [f"images/case_aug000_{channel:04d}.nii.gz" for channel in range(channels)]
    assert sorted(contents("out")) == [*names, "labels/case_aug000.nii.gz"]
    assert [nibabel.load(f"out/{name}").get_data_dtype() for name in names] == [np.int16, np.float32][:channels]
    assert np.abs(voxels(f"out/{names[0]}") - voxels(f"out/{names[-1]}")).max() <= 0.5
    assert len(list_items("out")) == 1


def test_scans_of_one_name_are_told_apart_by_their_folders(run, files):
    for n in range(2):
        save(f"sub{n}/anat/t1.nii", voxels(files[n]["image"]))
    Path("list.json").write_text(json.dumps([{"image": f"sub{n}/anat/t1.nii", "label": n} for n in range(2)]))
    run("augment random list.json -o out")
    assert sorted(contents("out")) == ["images/sub0_anat_t1_aug000.nii", "images/sub1_anat_t1_aug000.nii"]
    assert "listed twice" in run("augment random sub0/anat/t1.nii sub0/anat/t1.nii -o twice", fails=True)


def test_a_colour_picture_and_its_palette_label(run):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60, 3), np.uint8)).save("photo.jpg")
    label = Image.fromarray(phantom(0, (40, 60))["label"][0].numpy())
    label.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
    label.save("mask.png")
    run("augment random photo.jpg --label mask.png -o out")
    for name, mode in (("images", "RGB"), ("labels", "P")):
        with Image.open(f"out/{name}/photo_aug000.png") as picture:
            assert (picture.mode, picture.size) == (mode, (60, 40))


def with_simpleitk(image, field):
    image = SimpleITK.ReadImage(image)
    transform = SimpleITK.DisplacementFieldTransform(SimpleITK.ReadImage(field, SimpleITK.sitkVectorFloat64))
    return SimpleITK.GetArrayFromImage(SimpleITK.Resample(image, transform, defaultPixelValue=np.nan)).T


def with_ants(image, field):
    if not shutil.which("antsApplyTransforms"):
        pytest.skip("needs the ANTs programs on PATH")
    dims = SimpleITK.ReadImage(image).GetDimension()
    command = f"antsApplyTransforms -d {dims} -i {image} -r {image} -t {field} -f -99 -o ants.nii"
    subprocess.run(command.split(), check=True)
    values = voxels("ants.nii")
    return np.where(values == -99, np.nan, values)


@pytest.mark.parametrize("resample", [with_simpleitk, with_ants])
@pytest.mark.parametrize("shape", [(36, 40, 24), (56, 48)])
def test_other_tools_reproduce_the_warp_and_undo_it(run, resample, shape):
    dims, to_world = len(shape), np.eye(4)
    to_world[:dims, :dims] = affine.rotation(np.array([0.2, -0.3, 0.4]), dims) * [-1.5, 2.0, 3.5][:dims]
    to_world[:dims, 3] = [30, -70, 12][:dims]
    # Smooth, so that the way back loses little to interpolation.
    original = np.sin(np.indices(shape) / 5).sum(0).astype(np.float32)
    save("a.nii.gz", original, to_world)
    run("augment random a.nii.gz -o out --fields --t-range 1 1")
    ours = voxels("out/images/a_aug000.nii.gz")
    theirs = resample("a.nii.gz", "out/fields/a_aug000_warp.nii.gz")
    back = resample("out/images/a_aug000.nii.gz", "out/fields/a_aug000_inverse_warp.nii.gz")
    assert np.abs(ours - original).mean() > 0.05
    assert np.isfinite(theirs).mean() > 0.8
    assert np.nanmax(np.abs(theirs - ours)) < 1e-3
    assert np.nanmean(np.abs(back - original)) < 0.015


def test_a_dicom_series_with_a_label_on_a_flipped_grid(run, data_dir):
    series, label = data_dir / "awkward/example_ct_dicom", data_dir / "awkward/example_seg_dicom.nii.gz"
    run(f"augment random {series} --label {label} -o out")
    for source, key in ((series, "images"), (label, "labels")):
        old, new = read_image(source), read_image(f"out/{key}/example_ct_dicom_aug000.nii.gz")
        assert (new.dtype, new.shape) == (old.dtype, old.shape)
        assert np.allclose(new.affine, old.affine, atol=1e-3)


def test_another_scan_of_one_name_is_never_taken_for_done(run, files):
    for n, name in enumerate(["one/t1.nii", "two/t1.nii", "three/t1.nii.gz"]):
        save(name, voxels(files[n]["image"]))
    save("mask.nii", voxels(files[0]["label"]))
    run("augment random one/t1.nii --label mask.nii -o out")
    assert "another scan" in run("augment random two/t1.nii --label mask.nii -o out --resume", fails=True)
    assert "name of a new copy" in run("augment random three/t1.nii.gz -o out", fails=True)
    run("augment random three/t1.nii.gz -o out --overwrite")
    assert list(contents("out")) == ["images/t1_aug000.nii.gz"]


def test_requests_that_cannot_be_met(run, files):
    Path("list.json").write_text(json.dumps([files[0], {"image": [files[1]["image"], files[2]["image"]]}]))
    assert "channel file" in run("augment random list.json -o out", fails=True)
    assert "limit" in run(f"augment random {files[0]['image']} -o out -n 10001", fails=True)


@pytest.mark.parametrize("name", ["mask.seg.nrrd", "mask.nii.gz", "mask.mha"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_cropped_label_gets_room_to_move(run, name, step):
    block = np.zeros((24, 20, 22), np.float32)
    block[8:15, 6:13, 9:16] = 100
    save("a.nii", block)
    mask = SimpleITK.ReadImage("a.nii")[8:15, 6:13, 9:16][::step] > 0
    if name.endswith(".nrrd"):
        fields = {"Segment0_Name": "Läsion", "Segment0_Extent": "0 6 0 6 0 6"}
        for key, value in {**fields, "Segmentation_ReferenceImageExtentOffset": "8 6 9"}.items():
            mask.SetMetaData(key, value)
    SimpleITK.WriteImage(mask, name)
    run(f"augment random a.nii --label {name} -o out --t-range 2 2")
    image, label = (SimpleITK.ReadImage(path) for path in ("out/images/a_aug000.nii", f"out/labels/a_aug000{name[4:]}"))
    assert (label.GetSize(), label.GetOrigin()) == (image.GetSize(), image.GetOrigin())
    assert SimpleITK.GetArrayFromImage(label != (image > 50)).sum() < 0.1 * 7**3
    assert len(Cohort("out")[0].label) == 24
    if name.endswith(".nrrd"):
        keys = ("Segment0_Name", "Segment0_Extent", "Segmentation_ReferenceImageExtentOffset")
        assert list(map(label.GetMetaData, keys)) == ["Läsion", "0 23 0 19 0 21", "0 0 0"]


def test_a_cropped_one_hot_label_stays_one_hot(run):
    save("a.nii", np.random.default_rng(0).integers(1, 99, (20, 20, 20), np.int16))
    save("b.nii", np.eye(2, dtype=np.uint8)[np.pad(np.ones((6, 6, 6), int), 2)])
    run("augment random a.nii --label b.nii -o out")
    label = voxels("out/labels/a_aug000.nii")
    assert (label.sum(-1) == np.ones((20, 20, 20))).all()
    assert 100 < label[..., 1].sum() < 400


def test_resuming_needs_the_model_and_the_options_of_the_first_run(run, saved, files):
    scan = files[0]["image"]
    run(f"augment random {scan} -o out")
    for other in (saved, "random --seed 1", "random --t-range 0 3", "random --padding-mode zeros"):
        model, _, options = str(other).partition(" ")
        assert "other options" in run(f"augment {model} {scan} -o out -n 2 --resume {options}", fails=True)
    assert "1 deformed copy" in run(f"augment random {scan} -o out -n 2 --resume")
