import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Flip

from monai_geoaug.io import Cohort, as_scan, read_image


def classes(label):
    image = np.random.default_rng(0).random((1, *label.shape[-2:]))
    return Cohort([{"image": image, "label": label}])[0].label.numpy()


def test_a_file_and_its_tensor_agree(nifti, oblique):
    path = nifti("a.nii")
    from_file, from_tensor = as_scan(path), as_scan(read_image(path))
    assert (from_file.name, from_tensor.name) == (path, "the image")
    assert (type(from_file.image), from_file.image.dtype) == (torch.Tensor, torch.float32)
    assert torch.equal(from_file.image, from_tensor.image)
    np.testing.assert_allclose(from_file.grid.voxel_to_world, oblique, atol=1e-5)


def test_pending_operations_are_applied(noise):
    image = MetaTensor(noise(1, 5, 6, 7, dtype="float32"))
    lazy = Flip(0, lazy=True)(image)
    assert torch.equal(as_scan(lazy).image, image.as_tensor().flip(1))
    assert lazy.pending_operations


@pytest.mark.parametrize("shape", [(9, 8, 1), (9, 1, 8)])
def test_one_slice_is_2d(nifti, noise, shape):
    scan = Cohort([{"image": nifti("a.nii", noise(*shape)), "label": nifti("b.nii", noise(*shape))}])[0]
    assert scan.image.shape[1:] == scan.grid.shape == scan.label.shape == scan.label_grid.shape == (9, 8)


def test_channel(noise):
    picture, volume = as_scan(noise(4, 5, 6)), as_scan(noise(4, 5, 6, 7), "the volume")
    assert torch.equal(picture.channel(None), picture.image[:3].mean(0))
    assert torch.equal(picture.channel(0), picture.image[0])
    assert torch.equal(volume.channel(None), volume.image[0])
    for index in (-1, 4):
        with pytest.raises(ValueError, match="the volume has 4 channel"):
            volume.channel(index)
    volume.image[2] = 0
    with pytest.raises(ValueError, match="Channel 2 of the volume is constant"):
        volume.channel(2)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_voxels_must_be_finite(nifti, noise, bad):
    array = noise(dtype="float32")
    array[3, 4, 5] = bad
    path = nifti("bad.nii", array)
    for item in (path, {"image": nifti("good.nii"), "label": path}):
        with pytest.raises(ValueError, match=r"bad\.nii has 1 NaN or infinite"):
            Cohort([item])[0]


def test_unusable_images():
    with pytest.raises(ValueError, match="moving is constant"):
        as_scan(torch.ones(1, 4, 4), "moving")
    with pytest.raises(ValueError, match=r"moving.*channels first"):
        as_scan(torch.eye(4), "moving")
    with pytest.raises(TypeError, match="moving"):
        as_scan({}, "moving")


def test_a_label_must_overlap_its_image(nifti, noise, oblique):
    near, far = oblique @ np.diag([0.5, 0.5, 0.5, 1]), oblique.copy()
    far[:3, 3] += 20 * far[:3, 0]
    scan = Cohort([{"image": nifti("a.nii"), "label": nifti("b.nii", noise(4, 5, 6), near)}])[0]
    np.testing.assert_allclose(scan.label_grid.voxel_to_world, near, atol=1e-5)
    with pytest.raises(ValueError, match=r"a\.nii.*b\.nii and its image do not overlap"):
        Cohort([{"image": nifti("a.nii"), "label": nifti("b.nii", noise(4, 5, 6), far)}])[0]


def test_a_plain_label_lies_on_its_images_grid(nifti, noise):
    scan = Cohort([{"image": nifti("a.nii"), "label": noise()}])[0]
    assert scan.label_grid is scan.grid
    with pytest.raises(ValueError, match=r"the label of .*a\.nii has the spatial shape"):
        Cohort([{"image": nifti("a.nii"), "label": noise(1, 4, 4, 4)}])[0]


@pytest.mark.parametrize("count", [2, 4, 118])
def test_one_hot_gives_back_its_indices_even_padded(count):
    indices = np.random.default_rng(0).integers(0, count, (40, 40)) * (np.arange(40) > 10)
    one_hot = np.moveaxis(np.eye(count)[indices], -1, 0)
    np.testing.assert_array_equal(classes(one_hot), indices)
    np.testing.assert_array_equal(classes(np.pad(one_hot, [(0, 0), (1, 1), (1, 1)])), np.pad(indices, 1))


def test_nested_masks_are_numbered_alike_in_every_scan():
    depth = np.tile([0, 0, 1, 2, 3], (4, 1))
    nested = np.stack([depth >= 1, depth >= 2, depth >= 3])
    full, partial = classes(nested)[0], classes(nested[..., :4])[0]
    assert full[0] == 0
    assert len(set(full)) == 4
    np.testing.assert_array_equal(partial, full[:4])


def test_soft_masks_are_thresholded():
    np.testing.assert_array_equal(classes(np.array([[[0, 0.3], [0.7, 1]]])), [[0, 0], [1, 1]])


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("example_ct_dicom", "example_seg_dicom.nii.gz"),
        ("example_ct_sm.nii.gz", "example_seg.nii.gz"),
        ("brain1_image.nrrd", "brain1_label.nrrd"),
    ],
)
def test_real_pairs(data_dir, image, label):
    scan = Cohort([{"image": data_dir / "awkward" / image, "label": data_dir / "awkward" / label}])[0]
    np.testing.assert_allclose(scan.grid.centre, scan.label_grid.centre, atol=0.01)
    assert scan.label.dtype == torch.int32
    np.testing.assert_array_equal(scan.label, read_image(data_dir / "awkward" / label).numpy()[0])
