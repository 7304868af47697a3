import importlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from monai.utils import set_determinism

from monai_geoaug.io.phantoms import write_phantoms

pytestmark = pytest.mark.slow

QUICK = ["--held-out", "1", "--steps", "100", "--views", "3", "--size", "20", "24", "20", "--device", "cpu"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module
    set_determinism(None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write_phantoms(folder, 5, (20, 24, 20), 4.0)
    return folder


def test_the_unet_learns_and_views_keep_its_dice(example, folder):
    results = example("hippocampus_unet").main(["--data", str(folder), "--labels", "2", *QUICK])
    assert results["plain"] > 0.6
    assert results["test-time augmentation"] > results["plain"] - 0.05


def test_one_label_is_enough_for_phantoms(example, folder):
    results = example("one_shot").main(["--data", str(folder), *QUICK])
    assert len(set(results.values())) == 3
    assert min(results.values()) > 0.6


def test_a_decathlon_folder_is_split_without_leaks(example, folder, tmp_path):
    for name in ("images", "labels"):
        shutil.copytree(folder / name, tmp_path / f"{name}Tr")
        (tmp_path / f"{name}Tr" / "._phantom_000.nii.gz").touch()
    module = example("hippocampus_unet")
    labelled, unlabelled, held_out = module.split(module.parse("", 2, ["--data", str(tmp_path), *QUICK]))
    assert [len(part) for part in (labelled, unlabelled, held_out)] == [2, 2, 1]
    assert len({item["image"] for item in labelled + unlabelled + held_out}) == 5
    assert not any("label" in item for item in unlabelled)


def test_without_a_folder_the_task_is_asked_for(example, files, tmp_path, monkeypatch):
    module, asked = example("hippocampus_unet"), []

    def download(root, task, section, **options):
        asked.append((root.is_dir(), task, options["download"]))
        return SimpleNamespace(data=files)

    monkeypatch.setattr(module, "DecathlonDataset", download)
    assert module.labelled_scans(None, tmp_path / "new") == files
    assert asked == [(True, "Task04_Hippocampus", True)]


def test_too_few_scans_are_explained(example, folder, tmp_path):
    with pytest.raises(SystemExit, match="imagesTr and labelsTr"):
        example("hippocampus_unet").main(["--data", str(tmp_path)])
    with pytest.raises(SystemExit, match="5 scans must make"):
        example("hippocampus_unet").main(["--data", str(folder)])
