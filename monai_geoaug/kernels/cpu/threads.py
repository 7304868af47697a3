"""Spread serial kernels over threads. Numba's own parallel loops would crash forked loader workers."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.process_cpu_count(), thread_name_prefix="monai_geoaug")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A pool's threads do not survive a fork.


def share(work: Callable[[Iterator[int]], None], jobs: range, least_each: int = 4) -> None:
    """Run ``work`` on as many threads as torch may use. Each takes its jobs from one common iterator."""
    threads = min(torch.get_num_threads(), len(jobs) // least_each)
    remaining = iter(jobs)
    others = [_pool().submit(work, remaining) for _ in range(threads - 1)]
    work(remaining)
    for other in others:
        if not other.cancel():
            other.result()
