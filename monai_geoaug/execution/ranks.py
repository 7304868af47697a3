"""Find out whether the other processes of a distributed job make the same call, without hanging if they do not."""

import contextlib
import datetime
import functools
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import distributed

logger = logging.getLogger(__name__)

_WAIT = datetime.timedelta(seconds=15)  # For the others to begin.
_PATIENCE = datetime.timedelta(days=1)  # One rank may finish its share long before another.
_POLL_SECONDS = 0.05
_DONE_ALONE = Counter[str]()


@functools.cache
def _launchers_store(rank: int) -> Any:
    """Torch's own ``env://`` rendezvous would block until every process has come."""
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return distributed.TCPStore(address, port, is_master=hosts, timeout=_WAIT, multi_tenant=True)


def _meeting(store: Any, ranks: int, task: str) -> int | None:
    """The number of the meeting at which every process is now, or None if this one is to work alone.

    One counter holds all arrivals, and a process that gives up takes its own back. So calls that only some processes
    make leave no trace in later meetings. It also leaves word, lest a latecomer wait and be met by its next task.
    """
    alone = f"alone/{task}/{_DONE_ALONE[task]}"
    if not store.check([alone]):
        meeting, deadline = (store.add("arrivals", 1) - 1) // ranks, time.monotonic() + _WAIT.total_seconds()
        while store.add("arrivals", 0) < (meeting + 1) * ranks:
            if time.monotonic() > deadline:
                store.set(alone, "yes")
            if store.check([alone]) and _withdrawn(store, (meeting + 1) * ranks):
                break
            time.sleep(_POLL_SECONDS)
        else:
            return meeting
    _DONE_ALONE[task] += 1
    return None


def _withdrawn(store: Any, complete: int) -> bool:
    """Take one arrival back, unless the count is ``complete`` or changes meanwhile."""
    # Two that withdraw at once would both read the lowered count as their own doing, so they take turns.
    try:
        first, count = store.add("withdrawing", 1) == 1, store.add("arrivals", 0)
        return first and count < complete and int(store.compare_set("arrivals", str(count), str(count - 1))) < count
    finally:
        store.add("withdrawing", -1)


def _check_same(task: Mapping[str, str], group: Any) -> None:
    tasks: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(tasks, dict(task), group)
    for part in task:
        camps = defaultdict(list)
        for rank, own in enumerate(tasks):
            camps[own[part]].append(rank)
        if len(camps) > 1:
            raise ValueError(
                f"The processes that share this fit were given different {part}: ranks "
                f"{' differ from ranks '.join(map(str, camps.values()))}. Give every rank the whole cohort, in one "
                "order and with the same arguments, or pass distributed=False for each to fit its own model."
            )


@contextlib.contextmanager
def process_group(wanted: bool, describe: Callable[[], Mapping[str, str]]) -> Iterator[Any]:
    """A group of all the job's processes, for messages on the host. None outside a job, or if some do not come.

    ``describe`` gives a digest of each part of the task, on which all must agree.
    """
    running = distributed.is_available() and distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if running else (0, 1)
    if not running and {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if not wanted or ranks == 1:
        yield None
        return
    task, meeting = describe(), None
    # The store may be the first rank's, which has not opened it or has ended.
    with contextlib.suppress(distributed.DistError):
        shared = distributed.group.WORLD.get_group_store() if running else _launchers_store(rank)  # type: ignore[union-attr]
        store = distributed.PrefixStore(f"monai_geoaug/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
        meeting = _meeting(store, ranks, "-".join(task.values()))
    if meeting is None:
        logger.warning("Rank %d fits alone, as not all ranks began in time. distributed=False saves the wait.", rank)
        yield None
        return
    if not running:
        # Keys left in the launcher's store would mislead the next group, ours or the user's, unless each has its own.
        own = distributed.PrefixStore(str(meeting), store)
        distributed.init_process_group("gloo", store=own, rank=rank, world_size=ranks, timeout=_PATIENCE)
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        _check_same(task, group)
        yield group
    finally:
        distributed.destroy_process_group(group if running else None)
