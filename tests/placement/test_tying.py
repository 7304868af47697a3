"""Unseen scans land in the same place however they were prepared, or are refused."""

import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor

from monai_geoaug import GeodesicSubspace, PlacementError, RandomGeodesics, kernels, load_model
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import transform_points

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def brain():
    return load_model("brain-t1")


@pytest.fixture(scope="module")
def ct(data_dir, load):
    return load({"image": data_dir / "awkward" / "example_ct_sm.nii.gz"})["image"]


def landmarks(model, image):
    """Where the template's tissue lies in a scan's world."""
    atlas, tie = model.fitted.atlases[0], model.tie(image)
    points = transform_points(
        atlas.template.grid.voxel_to_world, np.argwhere(atlas.template.image.values[0].numpy() > 0.3)[::9]
    )
    return kernels.map_points(
        atlas.onto_template(torch.tensor(tie.pose), tie.momenta[0]), torch.tensor(points.T).float()
    )


def scale(tie):
    return np.linalg.det(tie.pose) ** (1 / 3)


def cut(image, axis, start, stop):
    part = [slice(None)] * 3
    part[axis] = slice(round(start * image.shape[axis + 1]), round(stop * image.shape[axis + 1]))
    return transforms.SpatialCrop(roi_slices=part)(image)


def test_preprocessing_moves_a_tie_by_less_than_a_voxel(brain, real_files, load):
    raw = load(real_files("ixi-head", "validation")[0])["image"]
    bright, expected = float(np.percentile(raw, 95)), landmarks(brain, raw)
    for step in (
        transforms.ScaleIntensityRange(bright / 10, bright, 0, 1, clip=True),
        transforms.NormalizeIntensity(),
        transforms.NormalizeIntensity(nonzero=True),
        transforms.CropForeground(),
    ):
        assert (landmarks(brain, step(raw.clone())) - expected).norm(dim=0).mean() < 1.2, step


def test_a_stripped_brain_at_1_mm_in_another_orientation(brain, real_files, load):
    scan = load(real_files("ixi-head", "validation")[1])
    mask = -torch.max_pool3d(-torch.max_pool3d((scan["label"] > 0).float(), 3, 1, 1), 3, 1, 1)
    stripped = transforms.Spacing(1.0)(transforms.Orientation("LIA", labels=None)(scan["image"] * mask))
    assert (landmarks(brain, stripped) - landmarks(brain, scan["image"])).norm(dim=0).mean() < 3


@pytest.mark.parametrize(
    ("axis", "start", "stop"), [(1, 0, 0.5), (1, 0.5, 1), (1, 0.25, 0.75), (1, 0.2, 1), (0, 0.4, 1)]
)
def test_coverage_is_not_mistaken_for_the_size_of_a_head(brain, real_files, load, axis, start, stop):
    whole = load(real_files("ixi-head", "validation")[2])["image"]
    assert scale(brain.tie(cut(whole, axis, start, stop))) == pytest.approx(scale(brain.tie(whole)), rel=0.05)


@pytest.mark.parametrize("name", ["head", "ct"])
def test_a_cohort_of_mixed_coverage_gets_the_scales_of_the_whole_scans(real_files, load, ct, name):
    if name == "head":
        whole, axis = [load(item)["image"] for item in real_files("ixi-head")[:6]], 1
    else:
        model, axis = RandomGeodesics(magnitude=0.015), 2
        whole = [MetaTensor(model.sample(ct, np.random.RandomState(n))(ct).as_tensor(), ct.affine) for n in range(6)]
    spans = [(0, 0.5), (0.5, 1), (0.2, 0.8), (0, 0.75), (0.15, 1), (0, 1)]
    parts = [
        MetaTensor((part := cut(image, axis, *span)).as_tensor(), part.affine)
        for image, span in zip(whole, spans, strict=True)
    ]
    scales = []
    for cohort in (whole, parts):
        fitted = GeodesicSubspace.fit(cohort, progress=False)
        scales.append([scale(fitted.tie(image)) for image in cohort])
    np.testing.assert_allclose(scales[1], scales[0], rtol=0.05)
    assert fitted.fitted.atlases[0].template.grid.extent[2] > 0.75 * Grid.of(ct).extent[2]


@pytest.mark.parametrize("name", ["brain-t1", "hippocampus-mri"])
def test_a_ct_is_refused_by_a_brain_model(ct, name):
    with pytest.raises(PlacementError, match=r"example_ct_sm.*other anatomy"):
        load_model(name).tie(ct)


def test_a_slab_of_ct_is_refused_by_a_model_of_a_few_heads(data_dir, real_files, ct):
    fitted = GeodesicSubspace.fit([item["image"] for item in real_files("ixi-deep-brain")[:3]], progress=False)
    for image in (ct, data_dir / "awkward" / "example_ct_dicom"):
        for model in (fitted, load_model("brain-t1")):
            with pytest.raises(PlacementError, match="other anatomy"):
                model.tie(image)


def test_ties_in_a_batch_are_those_made_one_by_one(model_2d, files_2d, load):
    images = [MetaTensor((image := load(item)["image"]).as_tensor(), image.affine) for item in files_2d[:3]]
    for image, tie in zip(images, model_2d.tie_all(images), strict=True):
        assert (
            np.abs(
                transform_points(tie.pose, model_2d.fitted.atlases[0].space.lattice.centre)
                - transform_points(model_2d.tie(image).pose, model_2d.fitted.atlases[0].space.lattice.centre)
            ).max()
            < 0.5
        )
