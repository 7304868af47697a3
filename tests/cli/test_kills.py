"""A child is killed when half of a file's bytes are on disk, which is the worst moment."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from monai_geoaug import load_model
from monai_geoaug.io import list_items, read_image

pytestmark = [pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL"), pytest.mark.slow]

# The kernel cache and the like are written elsewhere, and do not count.
KILLER = """
import os, pathlib, signal, sys, nibabel

def halting(owner, name, path_at, countdown):
    write = getattr(owner, name)

    def halted(*arguments):
        write(*arguments)
        path = pathlib.Path(arguments[path_at]).absolute()
        if pathlib.Path.cwd() in path.parents and not countdown.pop():
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, halted)
"""


def killed(code, *arguments):
    child = subprocess.run([sys.executable, "-c", KILLER + code, *map(str, arguments)], capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL, child.stderr


def visible(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_a_kill_during_save_leaves_the_old_model(tmp_path, monkeypatch, saved, model_2d):
    monkeypatch.chdir(tmp_path)
    model_2d.save("model.safetensors")
    killed(
        "import safetensors.numpy\n"
        "from monai_geoaug import load_model\n"
        "halting(safetensors.numpy, 'save_file', 1, [0])\n"
        "load_model(sys.argv[1]).save('model.safetensors')",
        saved,
    )
    assert list(visible(tmp_path)) == [Path("model.safetensors")]
    assert load_model("model.safetensors").fingerprint == model_2d.fingerprint


def test_a_kill_during_augment_leaves_whole_pairs_and_resumes(run, saved, scans):
    run(f"augment {saved} {scans} -o old --seed 1 --t-range 1 1")
    run(f"augment {saved} {scans} -o new")
    shutil.copytree("old", "out")
    killed(
        "from monai_geoaug.cli import main\n"
        "halting(nibabel.Nifti1Image, 'to_filename', 1, [0, 1, 1, 1])\n"
        "main(sys.argv[1:])",
        *f"augment {saved} {scans} -o out --overwrite".split(),
    )
    old, new, left = map(visible, ("old", "new", "out"))
    assert len(left) == 11
    for path, content in left.items():
        assert content in (old[path], new[path])
        assert read_image(Path("out", path)).any()
    for item in list_items("out"):
        image, label = (Path(item[key]).relative_to("out") for key in ("image", "label"))
        assert (left[image] == new[image]) == (left[label] == new[label])
    assert "other options" in run(f"augment {saved} {scans} -o out --resume", fails=True)
    for item in list_items("out")[1:]:
        Path(item["image"]).unlink()
    assert "5 deformed copies" in run(f"augment {saved} {scans} -o out --resume")
    assert visible("out") == new
