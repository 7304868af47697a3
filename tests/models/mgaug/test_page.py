"""The snippets of docs/mgaug.md, in order."""

import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[3] / "docs" / "mgaug.md"


def test_the_snippets_run(files_2d, load):
    names = {"train_files": files_2d[:4], "network": torch.nn.Conv2d(1, 4, 1), "steps": 51}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    assert names["transform"](load(files_2d[0]))["image"].shape == (1, 56, 48)
    assert len({names[name].fingerprint for name in ("model", "first", "nearby", "adapted")}) == 4
