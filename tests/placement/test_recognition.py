"""A scan is taken for itself and for no other, however it is read and stored."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from PIL import Image

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, ShapeStatistics, Tie, load_model
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.placement import signature
from tests.transforms.helpers import deform, values

pytestmark = pytest.mark.slow

SIDE = 44


def fit(data, **options):
    return GeodesicSubspace.fit(data, progress=False, **options)


def loaded(path, **options):
    return mt.LoadImage(ensure_channel_first=True, **options)(path)


def deformed(image, model, **rest):
    return deform("image", model, t_range=(1, 1))({"image": image, **rest})["image"]


def assert_alike(found, expected, original):
    assert (values(found) - values(expected)).abs().mean() < 0.05 * (values(expected) - values(original)).abs().mean()


def picture(seed, shape=(SIDE, SIDE)):
    plane = phantom(seed, shape)["image"][0].numpy()
    return (plane / plane.max() * 255).astype(np.uint8)


@pytest.fixture(scope="module", params=[(SIDE, SIDE), (SIDE, 52)], ids=["square", "oblong"])
def pictures(request, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("pictures") / "scan.png" for _ in range(3)]
    for seed, path in enumerate(paths):
        Image.fromarray(picture(seed, request.param)).save(path)
    return paths, fit(paths)


@pytest.mark.parametrize("step", [mt.Flip(0), mt.Rotate90(), mt.SpatialPad((60, 70), "end")], ids=type)
def test_a_picture_s_affine_is_believed(pictures, step):
    (path, *_), model = pictures
    image = loaded(path)
    found = step.inverse(mt.ToDevice("cpu")(step(image)).copy_(deformed(step(image), model)))
    assert_alike(found[:, 4:-4, 4:-4], deformed(image, model)[:, 4:-4, 4:-4], image[:, 4:-4, 4:-4])


@pytest.mark.parametrize("align", [False, True])
def test_a_picture_that_is_read_the_other_way_round_gets_the_same_deformation(pictures, align):
    (path, *_), model = pictures
    image, turned = (
        loaded(path),
        mt.Flip(1)(mt.ScaleIntensity()(loaded(path, reader="PILReader", reverse_indexing=False))),
    )
    tie = {"geodesic_tie": GeodesicAlignd("image", model)({"image": turned})["geodesic_tie"]} if align else {}
    out = deformed(turned, model, **tie)
    assert_alike(values(out).flip(2).mT * image.max(), deformed(image, model), image)
    assert torch.allclose(values(deform().deformation_of(out)(turned)), values(out), atol=1e-3)


def test_a_volume_that_is_read_in_c_order_gets_the_same_deformation(files, model, tmp_path):
    SimpleITK.WriteImage(SimpleITK.ReadImage(files[0]["image"]), path := tmp_path / "copy.nrrd")
    image, turned = loaded(files[0]["image"]), loaded(path, reader="NrrdReader", index_order="C")
    assert_alike(values(deformed(turned, model)).permute(0, 3, 2, 1), deformed(image, model), image)


@pytest.mark.parametrize("axis", [2, 3], ids=["slices", "frames"])
def test_each_frame_of_a_file_is_a_scan_of_its_own(tmp_path, axis):
    frames = np.stack([picture(seed) for seed in range(4)], -1)
    image = nibabel.Nifti1Image(frames if axis == 2 else frames[:, :, None], np.diag([2.0, 2, 2, 1]))
    nibabel.save(image, path := tmp_path / "a.nii")
    parts = [loaded(path)[..., n] if axis == 2 else loaded(path)[n : n + 1] for n in range(4)]
    model = fit(parts[:3])
    assert [model.look_up(part).index for part in parts[:3]] == [0, 1, 2]
    assert model.look_up(parts[3]) is None
    assert all(model.contains([path, parts[3]]))
    if axis == 3:
        assert model.look_up(mt.AdjustContrast(1.3)(parts[1])).index == 1


def test_another_crop_of_a_fitted_file_is_another_scan(tmp_path):
    for n in range(3):
        both = np.concatenate([picture(n), picture(n + 3)])
        nibabel.save(nibabel.Nifti1Image(both, np.diag([2.0, 2, 2, 1])), tmp_path / f"{n}.nii")
    left, right = (mt.SpatialCrop(roi_start=(at, 0), roi_end=(at + SIDE, SIDE)) for at in (0, SIDE))
    model = fit(sorted(tmp_path.iterdir()), transform=left)
    assert model.look_up(mt.ScaleIntensity()(left(loaded(tmp_path / "0.nii")))).index == 0
    assert model.look_up(right(loaded(tmp_path / "0.nii"))) is None


def test_a_repeated_scan_counts_once_in_the_template():
    images = [phantom(seed, (SIDE, SIDE))["image"] for seed in range(4)]
    once, repeated = fit(images).template, fit(images + images[:1] * 12).template
    assert np.corrcoef(mt.ResampleToMatch()(repeated, once).flatten(), once.flatten())[0, 1] > 0.97


def test_an_id_that_is_used_again_lends_no_tie():
    scans = [{"image": phantom(seed, (SIDE, SIDE))["image"], "id": seed} for seed in range(6)]
    model = fit(scans[:4], id_key="id")
    for stranger in scans[4:]:
        assert torch.equal(deformed(stranger["image"], model, id=0), deformed(stranger["image"], model))
        image = MetaTensor(values(stranger["image"]), scans[0]["image"].affine)
        assert Tie.from_tensor(GeodesicAlignd("image", model)({"image": image, "id": 0})["geodesic_tie"]).index == -1
        assert not model.contains({**stranger, "id": 0})
    changed = mt.Compose([mt.ScaleIntensity(), mt.RandGaussianNoise(1, std=0.1), mt.CenterSpatialCrop(34)])
    assert model.look_up(changed.set_random_state(0)(scans[0]["image"]), 0).index == 0


def test_the_same_voxels_in_another_file_are_the_same_scan(files, unseen_files, model, tmp_path):
    copies = []
    for n, item in enumerate((files[1], unseen_files[0])):
        scan = nibabel.load(item["image"])
        nibabel.save(scan, tmp_path / f"{n}.nii")
        nibabel.save(scan.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / f"{n}-turned.nii.gz")
        np.save(tmp_path / f"{n}.npy", scan.get_fdata())
        copies += sorted(tmp_path.glob(f"{n}*"))
    assert list(model.contains(copies)) == [True] * 3 + [False] * 3
    assert model.look_up(mt.ScaleIntensity()(loaded(tmp_path / "0.nii"))).index == 1


def test_statistics_hold_no_one_scan(tmp_path):
    images = [phantom(seed, (48, 48))["image"] for seed in range(12)]
    fit(images, template=images[0]).save(path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="public_template"):
        ShapeStatistics.of(path)
    unknown = GeodesicSubspace(replace(load_model(path).fitted, given_template=None))
    with pytest.raises(ValueError, match="public_template"):
        ShapeStatistics.of(unknown)
    assert ShapeStatistics.of(str(path), public_template=True).cohort_size >= 10
    with pytest.raises(ValueError, match="at least 10 scans, not 1 with 2"):
        ShapeStatistics.of(fit(images[:2] * 6))
    with pytest.raises(ValueError, match="no scans"):
        ShapeStatistics.of("brain-t1")


def test_checks_on_a_device_wait_once_and_then_report_late(monkeypatch):
    class Copy:
        arrived = False

        def query(self):
            return self.arrived

    checks, seen, copy, card = signature.DeviceChecks(), [], Copy(), torch.device("cuda")
    monkeypatch.setattr(signature, "_recorded_event", lambda device: copy)
    monkeypatch.setattr(signature, "_SECONDS_BETWEEN_CHECKS", 0)
    for n in range(3):
        checks.submit(card, lambda n=n: torch.tensor(n), seen.append)
    assert seen == [0]
    copy.arrived = True
    checks.submit(card, lambda: torch.tensor(3), seen.append)
    assert seen == [0, 1]
