import datetime
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed

from monai_geoaug import GeodesicSubspace
from monai_geoaug.execution import ranks
from monai_geoaug.execution.executor import cache_key

pytestmark = pytest.mark.slow

RANK = """
import datetime, json, os, sys, time
from pathlib import Path
from torch import distributed
from monai_geoaug import GeodesicSubspace, MGAug
from monai_geoaug.execution import ranks

files, rank, found = json.loads(sys.argv[1]), int(os.environ["RANK"]), {"alone": []}

def fit(name, data, wait=120, kind=GeodesicSubspace, **options):
    ranks._WAIT = datetime.timedelta(seconds=wait)
    ranks.logger.warning = lambda *message: found["alone"].append(name)
    try:
        found[name] = kind.fit(data, progress=False, **options).fingerprint
    except ValueError as error:
        found[name] = str(error)

if rank == 0:
    fit("before the group", files[:2], wait=0.2)
    Path("done").touch()
while not Path("done").exists():
    time.sleep(0.05)
fit("shards", files[rank::2])
distributed.init_process_group("gloo")
if rank == 0:
    fit("first", files[:2], wait=0.2, seed=1)
distributed.barrier()
if rank == 1:
    fit("first", files[:2], wait=1000, seed=1)
fit("seeds", files, kind=MGAug, seed=rank)
fit("modes", files, kind=MGAug, num_modes=1 + rank)
fit("transforms", files, transform=lambda item: {**item, "image": item["image"] * (1 + rank)})
fit("together", files[:2])
distributed.barrier()
distributed.destroy_process_group()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def reports(files_2d, tmp_path_factory):
    """What two processes on this machine, started without torchrun, found in each of their fits."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    job["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command, folder = [sys.executable, "-c", RANK, json.dumps(files_2d[:4])], tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(command, cwd=folder, env={**os.environ, **job, "RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("name", "part"), [("shards", "data"), ("seeds", "settings"), ("modes", "settings"), ("transforms", "transforms")]
)
def test_every_rank_is_told_what_differs(reports, name, part):
    assert all(f"different {part}: ranks [0] differ from ranks [1]" in report[name] for report in reports)


def test_a_lone_or_late_rank_fits_alone_and_later_fits_are_shared(reports, files_2d):
    first, second = reports
    plain, seeded = (GeodesicSubspace.fit(files_2d[:2], seed=seed, progress=False).fingerprint for seed in (0, 1))
    assert first["before the group"] == first["together"] == second["together"] == plain
    assert first["first"] == second["first"] == seeded
    assert (first["alone"], second["alone"]) == (["before the group", "first"], ["first"])


@pytest.mark.parametrize("on_disk", [False, True])
def test_those_that_give_up_leave_no_trace_in_the_next_meeting(monkeypatch, tmp_path, on_disk):
    store = torch.distributed.FileStore(str(tmp_path / "store")) if on_disk else torch.distributed.HashStore()
    monkeypatch.setattr(ranks, "_DONE_ALONE", Counter())
    with ThreadPoolExecutor(6) as pool:
        for present, seconds, expected in ((5, 0.1, None), (6, 60, 0), (6, 60, 1)):
            monkeypatch.setattr(ranks, "_WAIT", datetime.timedelta(seconds=seconds))
            tasks = [f"{expected}-{n}" for n in range(present)]
            assert list(pool.map(lambda task: ranks._meeting(store, 6, task), tasks)) == [expected] * present


def test_only_content_is_hashed():
    with pytest.raises(TypeError, match="Cannot hash a function"):
        cache_key([1, {"step": lambda: None}])
