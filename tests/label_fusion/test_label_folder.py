import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

from monai_geoaug import propagate_labels
from monai_geoaug.label_fusion import propagation


def resave(path, change, to=None):
    image = nibabel.load(path, mmap=False)
    nibabel.save(nibabel.Nifti1Image(change(np.asarray(image.dataobj)), image.affine), to or path)


def correct(path, to=None):
    resave(path, lambda values: np.minimum(values, 2), to)


@pytest.fixture
def scan(files_2d, tmp_path):
    return shutil.copy(files_2d[5]["image"], tmp_path / "patient.nii.gz")


@pytest.fixture
def propagate(files_2d, scan, tmp_path):
    def run(source=0, image=scan, **options):
        data = [files_2d[source], {"image": image}]
        return Path(propagate_labels(data, tmp_path / "out", progress=False, **options)[0]["label"])

    return run


def test_a_correction_outlasts_other_sources_settings_and_releases(propagate, scan, monkeypatch):
    first = propagate()
    assert propagate(1) != first
    correct(first)
    content = first.read_bytes()
    assert propagate() == propagate(1) == propagate(2, min_dice=0.1) == first
    monkeypatch.setattr(propagation, "VERSION", "99")
    assert propagate(image=scan.rename(scan.with_name("renamed.nii.gz"))) == first
    assert first.read_bytes() == content


def test_a_correction_saved_in_another_format_is_found(propagate):
    first = propagate()
    correct(first, first.with_suffix(""))
    assert propagate(1) == first.with_suffix("")


def test_a_correction_is_not_given_to_a_changed_scan_or_a_namesake(propagate, scan, files_2d, tmp_path):
    correct(first := propagate())
    (tmp_path / "other").mkdir()
    assert propagate(image=shutil.copy(files_2d[6]["image"], tmp_path / "other" / scan.name)) != first
    resave(scan, lambda values: values[::-1])
    with pytest.raises(ValueError, match=f"{first.name} may have been corrected by hand, but .* has changed"):
        propagate()


def test_a_label_from_a_release_without_records_is_kept(propagate, files_2d, tmp_path, caplog):
    (tmp_path / "out").mkdir()
    old = shutil.copy(files_2d[5]["label"], tmp_path / "out" / "patient-0123456789.nii.gz")
    assert propagate() == old
    assert "no record" in caplog.text
    shutil.copy(old, old.with_name("patient-abcdefabcd.nii.gz"))
    with pytest.raises(ValueError, match=r"several labels.*0123456789.*abcdefabcd"):
        propagate()
