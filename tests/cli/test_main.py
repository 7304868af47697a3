import warnings
from importlib import metadata
from pathlib import Path

import pytest
from PIL import Image

from monai_geoaug.cli import info, main


@pytest.mark.parametrize("command", ["", "demo", "fit", "augment", "preview", "info"])
def test_help(run, command):
    assert run(f"{command} --help").startswith(f"usage: monai-geoaug {command}")


def test_version(run):
    assert run("--version").split() == ["monai-geoaug", metadata.version("monai-geoaug")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("info absent.safetensors", "absent.safetensors is neither a model file"),
        ("fit absent -o model", "absent does not exist"),
        ("fit {scans} -o model --device abacus", "cannot use 'abacus'"),
        ("fit {scans} -o model --num-modes 2", "--num-modes is for --method mgaug"),
        ("fit {scans} -o model --method mgaug --strategy atlas", "--strategy is for --method subspace"),
        ("augment random {scans} -o out -n 0", "whole number from 1"),
        ("augment random {scans} -o out --t-range 2 1", "t_range must be"),
        ("augment random {scans} -o out --label a.nii", "--label goes with a single scan"),
        ("augment random {scans} -o out --padding-mode wrap", "expected border"),
        ("augment random {scans} -o out --resume --overwrite", "one of them"),
        ("augment random {scans} -o out --references {scans}", "for a pairwise model"),
        ("preview random", "Name the scans"),
        ("preview random {scans} -o picture.txt", "Use .png"),
        ("demo -o picture.txt", "Use .png"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(run, scans, line, cause):
    assert cause in run(line.format(scans=scans), fails=True)
    assert not any(Path().iterdir())


def test_traceback_on_request():
    with pytest.raises(FileNotFoundError):
        main(["info", "absent", "--traceback"])


def test_an_interrupt_and_a_warning_are_one_line_each(monkeypatch, capsys):
    def interrupted(args):
        warnings.simplefilter("default")
        warnings.warn("two\nlines", stacklevel=1)
        raise KeyboardInterrupt

    monkeypatch.setattr(info, "run", interrupted)
    assert main(["info", "random"]) == 130
    assert capsys.readouterr().err == "monai-geoaug: warning: two lines\nmonai-geoaug: error: interrupted\n"


def test_progress_goes_to_standard_error(scans, tmp_path, capsys):
    assert main(["augment", "random", str(scans), "-o", str(tmp_path)]) == 0
    out, error = capsys.readouterr()
    assert "6/6" in error
    assert out == f"Wrote 6 deformed copies under {tmp_path}\n"


def test_demo_replaces_only_its_own_picture_and_prints_code_that_runs(run, scans_2d, files_2d):
    Path("geoaug-demo.png").touch()
    Path("mine.png").touch()
    assert "--overwrite" in run(f"demo --data {scans_2d} -o mine.png", fails=True)
    out = run(f"demo --data {scans_2d}")
    assert "6 of the 8 scans" in out
    assert str(Path("geoaug-demo.png").absolute()) in out
    with Image.open("geoaug-demo.png") as picture:
        assert picture.height > 900, "the pretrained model has rows of its own"
    names = {"train_files": files_2d[:2]}
    exec("\n".join(line[4:] for line in out.partition("To train with it:")[2].splitlines()), names)
    assert names["transform"](files_2d[0])["label"].shape == (1, 56, 48)


def test_demo_takes_unlabelled_pictures(run, files_2d, load):
    Path("pictures").mkdir()
    for n, item in enumerate(files_2d[:3]):
        image = load(item)["image"][0].numpy()
        Image.fromarray((255 * image / image.max()).astype("uint8")).convert("RGB").save(f"pictures/{n}.png")
    assert 'keys = ["image"]' in run("demo --data pictures")


def test_preview_keeps_what_exists(run, saved, files):
    Path("preview.png").write_text("mine")
    line = f"preview {saved} {files[0]['image']} --label {files[0]['label']} -n 1"
    assert "--overwrite" in run(line, fails=True)
    assert Path("preview.png").read_text() == "mine"
    run(f"{line} --overwrite")
    assert Path("preview.png").read_bytes().startswith(b"\x89PNG")
    assert "one of the inputs" in run("preview random preview.png --overwrite", fails=True)
