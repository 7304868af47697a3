"""Fits that fail, are interrupted, or are shared between processes."""

import gc
import inspect
import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.transforms import LoadImage

from monai_geoaug import GeodesicSubspace, MGAug, RegistrationSettings, load_model, register
from monai_geoaug.atlas import atlas, fitting
from monai_geoaug.atlas.cohort import FitOptions
from monai_geoaug.atlas.fitting import CohortFitter
from monai_geoaug.execution.executor import Executor
from monai_geoaug.io import Cohort, Scan
from monai_geoaug.io.phantoms import write_phantoms

pytestmark = pytest.mark.slow


def fit(data, **options):
    return GeodesicSubspace.fit(data, progress=False, **options)


def resaved(source, path, change=lambda values: values, shift=0):
    image = nibabel.load(source)
    nibabel.save(nibabel.Nifti1Image(change(image.get_fdata(dtype="f4")), image.affine + shift * np.eye(4, k=3)), path)
    return str(path)


def test_too_few_scans(files):
    with pytest.raises(ValueError, match=r"(?i)no scans|empty"):
        fit([])
    with pytest.raises(ValueError, match=r"phantom_000.* is the only scan"):
        fit(files[:1])


def test_bad_files_are_named_with_their_fault(files, files_2d, tmp_path):
    (tmp_path / "text.nii.gz").write_text("not a scan")
    holed = resaved(files[0]["image"], tmp_path / "holed.nii", lambda values: np.where(values > 500, np.nan, values))
    far = resaved(files[0]["label"], tmp_path / "far.nii", shift=900)
    for item, message in (
        (tmp_path / "text.nii.gz", r"text\.nii\.gz"),
        (holed, r"holed\.nii has .* NaN"),
        ({**files[0], "label": far}, r"far\.nii has the shape of its image but another header"),
        (files_2d[7], r"phantom_007.* is 2D"),
    ):
        with pytest.raises(ValueError, match=message):
            fit([*files[1:3], item])


def test_bad_arguments(files):
    with pytest.raises(ValueError, match="strategy must be"):
        fit(files, strategy="atals")
    with pytest.raises(TypeError, match="lesions"):
        fit(files, lesions=[1])
    with pytest.raises(ValueError, match="similarity must be"):
        RegistrationSettings(similarity="ncc")
    with pytest.raises(TypeError, match="settings must be a RegistrationSettings"):
        fit(files, settings={"regularity": 20})


def test_tie_all_needs_a_class_for_each_image(model_2d, files_2d):
    with pytest.raises(ValueError, match=r"1 class\(es\) for 2 image"):
        model_2d.tie_all([item["image"] for item in files_2d[:2]], groups=[0])


def test_no_label_key_means_no_labels(files_2d):
    assert not fit(files_2d[:2], label_key=None).fitted.scans.has_labels.any()


def test_settings_may_be_numpy_numbers(files_2d, tmp_path):
    settings = RegistrationSettings(evaluations=np.array([2, 2]), regularity=np.float32(20))
    fit(files_2d[:2], settings=settings).save(tmp_path / "model.safetensors")
    plain = fit(files_2d[:2], settings=RegistrationSettings(evaluations=(2, 2), regularity=20.0))
    assert load_model(tmp_path / "model.safetensors").fingerprint == plain.fingerprint


def test_both_fits_take_the_shared_arguments_alike():
    subspace, mgaug = (dict(inspect.signature(kind.fit).parameters) for kind in (GeodesicSubspace, MGAug))
    del subspace["strategy"], mgaug["num_modes"], mgaug["training"]
    assert subspace == mgaug


def test_progress_is_shown_and_few_scans_are_held(files, capsys, monkeypatch):
    held, read = [], Cohort.__getitem__

    def counting(cohort, index):
        held.append(sum(type(item) is Scan for item in gc.get_objects()))
        return read(cohort, index)

    monkeypatch.setattr(Cohort, "__getitem__", counting)
    monkeypatch.setattr(atlas, "_BATCH_VOXELS", 1)
    GeodesicSubspace.fit([item["image"] for item in files[:5]])
    assert "Registering: 100%" in capsys.readouterr().err
    assert max(held) - held[0] <= 2


@pytest.mark.parametrize("class_key", [None, "site"])
def test_results_go_straight_into_the_model(files_2d, monkeypatch, class_key):
    """No batch's maps outlive the next batch, and the cohort's maps are allocated once."""
    made, alive, with_maps = [], [], fitting._with_maps

    def watched(*arguments):
        alive.append(sum(maps() is not None for maps in made))
        found = with_maps(*arguments)
        made.append(weakref.ref(found.maps))
        return found

    class Allocations(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            if type(result) is torch.Tensor and result.ndim == 5 and len(result) >= 3:
                tables.append(result)
            return result

    tables = []
    monkeypatch.setattr(fitting, "_with_maps", watched)
    monkeypatch.setattr(atlas, "_BATCH_VOXELS", 1)
    data = [{**item, "site": n % 2} for n, item in enumerate(files_2d[:6])]
    with Allocations():
        maps = fit(data, class_key=class_key, settings=RegistrationSettings(evaluations=(2, 2))).fitted.scans.maps
    assert len(made) == 2 * len(data)
    assert max(alive) <= 1
    assert {table.data_ptr() for table in tables if table.shape[1:] == maps.shape[1:]} == {maps.data_ptr()}


def test_an_interrupted_fit_resumes_to_the_same_model(files, tmp_path, monkeypatch):
    monkeypatch.setattr(atlas, "_BATCH_VOXELS", 1)
    calls, match, limit = [], atlas.match, [None]

    def counting(*arguments):
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        calls.append(1)
        return match(*arguments)

    monkeypatch.setattr(atlas, "match", counting)
    expected, whole = fit(files[:3]).fingerprint, len(calls)
    limit[0] = whole + 7
    with pytest.raises(KeyboardInterrupt):
        fit(files[:3], cache_dir=tmp_path)
    limit[0] = None
    assert fit(files[:3], cache_dir=tmp_path).fingerprint == expected
    assert len(calls) == 2 * whole


def test_the_cache_serves_nothing_stale_or_damaged(files_2d, tmp_path):
    data = [
        {key: shutil.copy(path, tmp_path / f"{key}{n}.nii.gz") for key, path in item.items()}
        for n, item in enumerate(files_2d[:3])
    ]
    cache = tmp_path / "cache"
    seen = {fit(data, cache_dir=cache).fingerprint}
    for n, path in enumerate(sorted(cache.iterdir())):
        path.write_bytes(path.read_bytes()[:50] if n % 2 else path.read_bytes()[:-40] + bytes(range(40)))
    assert fit(data, cache_dir=cache).fingerprint in seen
    for key, options in (("image", {}), ("label", {}), (None, {"settings": RegistrationSettings(regularity=20)})):
        if key:
            resaved(data[0][key], data[0][key], lambda values: np.roll(values, 1, 0))
        found = fit(data, cache_dir=cache, **options).fingerprint
        assert found == fit(data, **options).fingerprint
        assert found not in seen
        seen.add(found)


RANK = """
import json, os, sys, torch
from monai_geoaug import GeodesicSubspace
from monai_geoaug.atlas import atlas
from monai_geoaug.execution import executor

calls, match = [], atlas.match
atlas.match = lambda *arguments: calls.append(1) or match(*arguments)
atlas._BATCH_VOXELS = executor._TURN = 1
files = json.loads(sys.argv[1])
GeodesicSubspace.fit(files, progress=False).save(f"{os.environ['RANK']}-{len(calls)}.safetensors")
try:
    GeodesicSubspace.fit([*files[:3], "broken.nii"], max_scans=2, progress=False, seed=1)
except ValueError as error:
    open(f"{os.environ['RANK']}.txt", "w").write(str(error))
torch.distributed.init_process_group("gloo")  # As a training script goes on to.
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_two_ranks_share_the_work_and_its_errors(files_2d, tmp_path, monkeypatch):
    (tmp_path / "rank.py").write_text(RANK)
    (tmp_path / "broken.nii").write_text("not a scan")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launch, "rank.py", json.dumps(files_2d[:4])], cwd=tmp_path, check=True, timeout=300)
    monkeypatch.setattr(atlas, "_BATCH_VOXELS", 1)
    alone, saved = fit(files_2d[:4]), sorted(tmp_path.glob("*.safetensors"))
    assert [path.stem for path in saved] == ["0-8", "1-8"]
    assert load_model(saved[0]).fingerprint == load_model(saved[1]).fingerprint == alone.fingerprint
    assert all("broken.nii" in Path(tmp_path, f"{rank}.txt").read_text() for rank in (0, 1))


@pytest.mark.parametrize("seed", [None, -1])
def test_a_bad_seed_is_refused_at_once(files, seed):
    with pytest.raises(ValueError, match="seed must be"):
        fit(files, seed=seed)


def test_a_cache_in_the_home_folder(files_2d, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    fit(files_2d[:2], cache_dir="~/cache")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_a_volume_without_its_channel_axis_does_not_pass_for_a_picture(files, model):
    volumes = [LoadImage()(item["image"]) for item in files[:2]]
    for call in (fit, lambda pair: register(*pair), model.tie_all):
        with pytest.raises(ValueError, match="no channel axis"):
            call(volumes)


def test_a_scan_may_be_given_as_the_files_of_its_channels(files_2d):
    scans = [[item["image"], item["label"]] for item in files_2d[:4]]
    model = fit(scans[:3])
    assert [model.tie(scan).index for scan in scans] == [0, 1, 2, -1]
    with pytest.raises(TypeError, match="RandomState"):
        model.sample(scans[0], np.random.default_rng(0))


def test_contains_takes_one_scan_or_none(model, files, unseen_files, scan):
    assert model.contains(files[0]) == model.contains(scan["image"]) == [True]
    assert not model.contains(unseen_files[0])
    assert model.contains([]) == []


def test_nnunet_s_ignore_label_guides_nothing(tmp_path):
    """Where nobody annotated must not matter, be it the same region in every scan or not."""
    momenta = []
    for name, value in (("named", 9), ("renumbered", 5)):
        for item in write_phantoms(tmp_path / name, 3, (40, 40)):
            label = nibabel.load(item["label"])
            classes = np.asarray(label.dataobj).copy()
            classes[:20] = value
            nibabel.save(nibabel.Nifti1Image(classes, label.affine), item["label"])
        (tmp_path / name / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "ignore": value}}))
        fitter = CohortFitter(Cohort(tmp_path / name), FitOptions(), Executor())
        assert (fitter.scan(0).label[:20] == -1).all()
        guided, blind = (fitter.prepared(fitter.scan(0), anatomy=anatomy) for anatomy in ([1, 2, 3], None))
        assert torch.equal(guided.resample(guided.grid)[1], blind.resample(blind.grid)[1])
        momenta.append(fitter.run().scans.momenta)
    assert torch.equal(*momenta)
