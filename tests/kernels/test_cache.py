"""Many processes and one cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

WORKERS = """
import multiprocessing, sys, torch
from monai_geoaug import kernels

def read(dtype):
    values = torch.arange(8.0).view(1, 2, 2, 2).to(dtype)
    mode = "bilinear" if dtype.is_floating_point else "nearest"
    return float(kernels.sample(kernels.Source(values, mode), torch.ones(3, 1)))

if __name__ == "__main__":
    dtypes = [torch.float32, torch.float64, torch.uint8]
    if sys.argv[1] == "here":
        print([read(dtype) for dtype in dtypes], sum(kernels.cpu.gather.blend.stats.cache_hits.values()))
    else:
        with multiprocessing.get_context(sys.argv[1]).Pool(3) as pool:
            print(pool.map(read, dtypes, 1))
"""


def run(folder, how, **environment):
    (folder / "workers.py").write_text(WORKERS)
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "cache"), **environment}
    command = [sys.executable, str(folder / "workers.py"), how]
    return subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE, timeout=300).stdout


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_that_start_together_leave_a_sound_cache(tmp_path, context):
    assert run(tmp_path, context) == "[7.0, 7.0, 7.0]\n"
    assert run(tmp_path, "here") == "[7.0, 7.0, 7.0] 2\n"


def test_a_truncated_cache_is_rebuilt(tmp_path):
    run(tmp_path, "here")
    for path in (*tmp_path.rglob("gather.blend*.nbi"), *tmp_path.rglob("picking.pick*.nbc")):
        path.write_bytes(path.read_bytes()[:40])
    assert run(tmp_path, "here") == "[7.0, 7.0, 7.0] 0\n"


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file, so nothing can be made inside it")
    assert run(tmp_path, "here", NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator") == "[7.0, 7.0, 7.0] 0\n"
