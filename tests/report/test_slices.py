import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Orientation
from PIL import Image

from monai_geoaug import Deformation
from monai_geoaug.geometry.grid import about
from monai_geoaug.io import as_scan
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.report.planes import PLANES, layout_of, plane_through
from monai_geoaug.report.slices import Shown, original, strip


def cut(scan, plane=None, shown=None, **options):
    page = plane_through(scan, layout_of(scan), plane)
    return strip("", scan, [shown or original(scan)], page, **options).slices[0]


def centre_of(mask):
    return (np.argwhere(mask).mean(0) + 0.5) / mask.shape


def marked(spacing=(2.0, 2.0, 2.0)):
    """A volume with one block, towards the right, the front and the top."""
    values = torch.zeros(1, 20, 20, 20)
    values[:, 14:18, 14:18, 14:18] = 1
    return MetaTensor(values, torch.diag(torch.tensor([*spacing, 1.0])))


@pytest.mark.parametrize("codes", ["RAS", "LPS", "PIR", "SLA"])
@pytest.mark.parametrize("plane", PLANES)
def test_any_orientation_is_shown_as_a_radiologist_reads_it(codes, plane):
    image, label = (Orientation(axcodes, labels=None)(marked()) for axcodes in (codes, "ILP"))
    shown = cut(as_scan(image, label=label, label_affine="own"), plane)
    assert centre_of(shown.image[..., 0] > 0.5) == pytest.approx([0.2, 0.2], abs=0.01)
    assert centre_of(shown.label == 1) == pytest.approx([0.2, 0.2], abs=0.01)


def test_thick_slices_choose_the_plane_and_are_drawn_to_scale():
    scan = as_scan(marked((1.0, 4.0, 2.0)))
    assert plane_through(scan, "world").letters == "SR"
    assert cut(scan).label.shape == (560, 280)
    assert cut(scan, "axial").label.shape == (560, 140)


def test_a_small_class_counts_in_choosing_the_slice():
    label = torch.zeros(1, 20, 20, 20)
    label[:, :10, :10, :], label[:, :12, :12, 10], label[:, 15, 15, 3] = 1, 1, 117
    scan = as_scan(marked(), label=MetaTensor(label, marked().affine))
    assert np.unique(cut(scan).label).tolist() == [0, 1, 117]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "array"])
def test_a_colour_picture_is_shown_as_a_viewer_shows_it(tmp_path, name):
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[2:6, 28:36, 0] = 255
    if name != "array":
        Image.fromarray(pixels).save(tmp_path / name)
    shown = cut(as_scan(np.moveaxis(pixels, -1, 0) if name == "array" else tmp_path / name)).image
    assert shown.shape == (280, 560, 3)
    assert centre_of(shown[..., 0] > 0.5) == pytest.approx([0.2, 0.8], abs=0.01)
    assert not shown[..., 1:].any()


def test_one_of_many_channels_is_shown_in_the_given_window():
    scan = as_scan(
        torch.rand(7, 8, 8, 8, generator=torch.Generator().manual_seed(0)) + torch.arange(7).view(7, 1, 1, 1)
    )
    shown = cut(scan, channel=5, window=(0, 10)).image
    assert shown.shape[-1] == 1
    assert 0.5 <= shown.min() < shown.max() <= 0.6


@pytest.mark.parametrize("shape", [(30, 30, 30), (40, 40)])
def test_growth_and_grid_follow_the_anatomy(shape):
    data = phantom(0, shape)
    scan = as_scan(data["image"], label=data["label"])
    larger = Deformation.affine(scan.grid, about(np.eye(len(shape)) * 1.25, scan.grid.centre))
    shown = Shown("", as_scan(larger(data["image"]), label=larger(data["label"], "label")), larger)
    before, after = cut(scan), cut(scan, shown=shown)
    assert np.allclose(after.growth, 1.25 ** len(shape), rtol=1e-3)
    assert np.allclose(after.origins - 279.5, (before.origins - 279.5) / 1.25, atol=0.01)
    assert (after.label == 1).sum() / (before.label == 1).sum() == pytest.approx(1.25**2, rel=0.12)
