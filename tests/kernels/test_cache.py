"""Many processes and one cache of compiled kernels."""

import os
import subprocess
import sys
import textwrap
from multiprocessing import forkserver

import numpy as np
import pytest

from monai_geoaug.kernels.cpu import cache, jit

pytestmark = pytest.mark.slow

KERNEL = """
import numpy as np
from monai_geoaug.kernels.cpu import jit

@jit.helper
def twice(x):
    return x + x

@jit.kernel
def doubled(values):
    out = np.empty(len(values), values.dtype)
    for n in range(len(values)):
        out[n] = twice(values[n])
    return out

def use(dtype):
    "The result, how many signatures were there beforehand, and how many had to be compiled."
    ready = len(doubled.signatures)
    return int(doubled(np.full(1, 4, dtype))[0]), ready, doubled.stats.cache_misses.total()
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Makes the same kernel anew, as another process would."""
    (path := tmp_path / "doubling.py").write_text(KERNEL)
    monkeypatch.setattr(jit, "_CACHED", [])
    monkeypatch.setattr(jit.numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def make():
        exec(compile(KERNEL, path, "exec"), names := {"__name__": __name__})
        return names["use"]

    return make


def run(folder, code, **environment):
    (folder / "doubling.py").write_text(KERNEL)
    (folder / "script.py").write_text(textwrap.dedent(code))
    command, environment = [sys.executable, str(folder / "script.py")], {**os.environ, **environment}
    return subprocess.run(command, env=environment, check=True, text=True, stdout=subprocess.PIPE, timeout=300).stdout


def test_each_signature_is_compiled_once(fresh):
    first, second, third = fresh(), fresh(), fresh()
    assert (first(np.float32), second(np.int64)) == ((8, 0, 1), (8, 0, 1))
    assert (third(np.int64), third(np.float32)) == ((8, 0, 0), (8, 1, 0))


@pytest.mark.parametrize("damage", ["cut short", "one bit", "changed source"])
def test_a_bad_file_is_replaced(fresh, tmp_path, monkeypatch, damage):
    fresh()(np.float32)
    (path,) = tmp_path.rglob("*.nbc")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= damage == "one bit"
    path.write_bytes(content[:40] if damage == "cut short" else content)
    if damage == "changed source":
        monkeypatch.setattr(cache, "_sources", lambda: 1)
    assert (fresh()(np.float32), fresh()(np.float32)) == ((8, 0, 1), (8, 0, 0))


def test_kernels_run_where_no_cache_can_be_written(fresh, tmp_path, monkeypatch):
    monkeypatch.setattr(jit.numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    early = fresh()
    (tmp_path / "cache").rename(tmp_path / "gone")
    (tmp_path / "cache").write_text("a file, so nothing can be made inside it")
    assert (early(np.float32), fresh()(np.float32)) == ((8, 0, 1), (8, 0, 1))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork server.")
def test_workers_inherit_what_earlier_workers_compiled(tmp_path):
    code = """
        import multiprocessing, sys
        import doubling

        def work(dtype):
            return *doubling.use(dtype), "numba.np.linalg" in sys.modules

        if __name__ == "__main__":
            for epoch in range(2):
                with multiprocessing.get_context("forkserver").Pool(2) as pool:
                    results = pool.map(work, ["float32", "int64"], 1)
            print(results)
    """
    assert run(tmp_path, code, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == "[(8, 2, 0, False), (8, 2, 0, False)]\n"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork server.")
def test_the_fork_server_imports_the_package_unless_the_user_chose_its_modules(monkeypatch):
    for before, after in (["__main__"], ["__main__", "monai_geoaug"]), (["json"], ["json"]), ([], []):
        monkeypatch.setattr(forkserver._forkserver, "_preload_modules", before)
        jit._preload_in_fork_server()
        assert forkserver._forkserver._preload_modules == after


def test_the_cpu_needs_neither_numba_s_compiler_nor_triton_nor_cuda(tmp_path):
    code = """
        import sys, torch
        from monai_geoaug import RandGeodesicDeform

        ramp = torch.arange(12.0).expand(1, 10, 12)
        moved = RandGeodesicDeform(prob=1).set_random_state(0)(ramp)
        print(0 < float((moved - ramp).abs().max()) < 3, "triton" in sys.modules, torch.cuda.is_initialized())
    """
    assert run(tmp_path, code, NUMBA_DISABLE_JIT="1") == "True False False\n"
