"""The manual runs, links to what exists, and names the whole API; the layers import downwards."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import monai_geoaug

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    ("checks", "kernels", "version"),
    ("geometry",),
    ("metatensor",),
    ("io",),
    ("execution",),
    ("registration",),
    ("label_fusion", "placement"),
    ("augment",),
    ("atlas",),
    ("models",),
    ("synthesis", "training"),
    ("transforms", "inferers"),
    ("report",),
    ("cli",),
    ("__init__", "__main__"),
]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, files, unseen_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"train_files": files, "val_files": unseen_files}
    for snippet in snippets(page):
        exec(compile(snippet, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in monai_geoaug.__all__ if not name.endswith(("D", "Dict")) and f"`{name}" not in text] == []


def test_imports_point_down():
    height = {name: n for n, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "monai_geoaug").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names):
                    package, part, *_ = [*name.split("."), ""]
                    assert package != "monai_geoaug" or part == own or height.get(part, 99) < height[own], (path, name)


def test_importing_the_package_loads_nothing_heavy_of_its_own_accord():
    code = "import sys, monai; before = set(sys.modules); import monai_geoaug; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "monai_geoaug.kernels" in loaded
    assert not {"SimpleITK", "matplotlib.figure", "monai_geoaug.kernels.cuda"} & set(loaded)
