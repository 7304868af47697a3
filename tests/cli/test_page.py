"""The shell commands of docs/command-line.md, in order."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from monai_geoaug import load_model

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"


def test_the_commands_run(run, scans, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    shutil.copytree(scans, "scans")
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)).splitlines():
        program, _, rest = line.partition(" ")
        if program == "torchrun":
            # The ranks meet on loopback, whatever this host's name resolves to.
            command = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", *shlex.split(rest)]
            ranks = subprocess.run(command, capture_output=True, text=True, timeout=300)
            assert ranks.returncode == 0, ranks.stderr
            assert ranks.stdout.count("Wrote") == 1
        else:
            assert program == "monai-geoaug"
            run(rest)
    pictures = {path.stem for path in Path().glob("*.png")}
    assert pictures == {"geoaug-demo", "mine", "samples", "sweep", "template"}
    assert len(load_model("shared.safetensors")) == len(load_model("model.safetensors")) == 6
    assert len(list(Path("augmented").glob("[!.]*/*"))) == 6 * 2 * 4
