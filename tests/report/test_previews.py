import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from monai_geoaug import GeodesicSubspace, preview
from monai_geoaug.report.cases import listed, read_case, template_cases
from monai_geoaug.report.previews import swept

pytestmark = pytest.mark.slow


def texts(figure):
    return [text.get_text() for text in figure.texts]


def panels(figure):
    return [np.asarray(axes.images[0].get_array()) for axes in figure.axes if axes.images]


def colours(panel):
    pixels = panel.reshape(-1, 3)
    return {tuple(pixel) for pixel in pixels[np.ptp(pixels, axis=1) > 0].tolist()}


def test_samples_are_seeded_and_have_outlines_and_grids(model, files, tmp_path):
    figure = preview(model, files, tmp_path / "new" / "a.png", num_samples=2)
    assert len(panels(figure)) == 2 * 3 * 2
    assert len(colours(panels(figure)[0])) == 3
    assert all(len(axes.collections) == 2 for axes in figure.axes[1:-1:2])
    assert (tmp_path / "new" / "a.png").read_bytes() == figure._repr_png_()
    same, other = (panels(preview(model, files[0], num_samples=1, seed=seed))[2] for seed in (0, 1))
    assert np.array_equal(same, panels(figure)[2])
    assert not np.array_equal(other, same)


def test_a_sweep_follows_one_geodesic(model, files):
    case = read_case(listed(files[0])[0], model)
    shown = list(swept(model, case, np.random.RandomState(0), 3, (0, 0.4)))
    assert [step.caption for step in shown] == ["original", "t = 0.20", "t = 0.40"]
    half, whole = (step.deformation.displacement() for step in shown[1:])
    assert (2 * half - whole).norm() < 0.15 * whole.norm()


def test_an_unseen_scan_in_memory_and_without_a_label(model, unseen_files, load):
    figure = preview(model, load(unseen_files[0])["image"], num_samples=1)
    assert "phantom_100.nii.gz" in texts(figure)
    assert not colours(panels(figure)[2])


def test_a_template_is_deformed_without_data(model, pairwise_model):
    before, _, after, _ = panels(preview(model, num_samples=1, t_range=(1, 1)))
    assert 0.5 < np.abs(after.astype(float) - before).mean() < 30
    with pytest.raises(ValueError, match="Name the scans"):
        preview(pairwise_model)


@pytest.mark.parametrize("as_files", [False, True])
def test_each_class_has_a_template_that_lies_as_its_pictures_do(tmp_path, as_files):
    items = []
    for n in range(4):
        pixels = np.zeros((32, 32), np.uint8)
        pixels[12 : 19 + n, 4 : 27 + n % 2] = 255
        Image.fromarray(pixels).save(tmp_path / f"{n}.png")
        items.append({"image": tmp_path / f"{n}.png" if as_files else pixels[None], "label": n // 2})
    model = GeodesicSubspace.fit(items, class_key="label", progress=False)
    assert [case.scan.name for case in template_cases(model)] == ["Template of class 0", "Template of class 1"]
    for data in (None, items):
        rows, columns = np.argwhere(panels(preview(model, data, num_samples=1, num_scans=1))[0][..., 0] > 128).std(0)
        assert columns > 2 * rows


def test_many_classes_and_a_sliver_of_a_scan():
    image = torch.rand(1, 400, 2, generator=torch.Generator().manual_seed(0))
    label = torch.arange(400).view(1, 400, 1).expand(1, 400, 2) // 4
    assert len(colours(panels(preview(None, {"image": image, "label": label}, num_samples=1))[0])) == 11


def test_a_file_name_stays_text(files_2d, tmp_path):
    name = r"a$\frac_$_肝.nii.gz"
    path = shutil.copy(files_2d[0]["image"], tmp_path / name)
    with matplotlib.rc_context({"image.origin": "lower", "figure.constrained_layout.use": True}):
        figure = preview(None, path, tmp_path / "a.png", num_samples=1)
    assert texts(figure)[0].endswith(name)
    assert (tmp_path / "a.png").stat().st_size > 10_000


@pytest.mark.parametrize("options", [{"num_samples": 0}, {"plane": "oblique"}, {"window": (1, 1)}, {"t_range": (1,)}])
def test_a_wrong_option_is_named(files_2d, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        preview(None, files_2d, **options)


def test_matplotlib_is_imported_late_and_pyplot_never(files_2d):
    code = (
        "import sys, monai\n"
        "before = set(sys.modules)\n"
        "import monai_geoaug.cli\n"
        "assert 'monai_geoaug.report.sheet' not in sys.modules\n"
        "import matplotlib\n"
        "matplotlib.use('svg')\n"
        "monai_geoaug.preview(None, sys.argv[1], num_samples=1)._repr_png_()\n"
        "print(matplotlib.get_backend(), 'matplotlib.pyplot' in set(sys.modules) - before)"
    )
    child = subprocess.run([sys.executable, "-c", code, files_2d[0]["image"]], capture_output=True, text=True)
    assert child.stdout == "svg False\n", child.stderr
