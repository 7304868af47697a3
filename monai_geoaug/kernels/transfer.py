"""Which device is meant, and copies to it that do not wait."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

_DTYPES = {"f": torch.float32, "i": torch.int64, "b": torch.bool}


def as_device(device: str | torch.device | None) -> torch.device | None:
    """A bare ``"cuda"`` is the card that is current now: in any other thread it would be the first.

    Until CUDA has started, the first is the current one. Asking would start it, which forked workers cannot survive.
    """
    device = None if device is None else torch.device(device)
    if device is not None and device.type == "cuda" and device.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def staging(words: int, device: torch.device) -> Tensor:
    """Int64 host memory to fill and send with ``non_blocking=True``.

    For a card it is pinned. Torch's allocator hands a pinned block out again only once its copy has finished, so take
    a new one for each copy.
    """
    return torch.empty(words, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def moved(values: Tensor, device: torch.device) -> Tensor:
    """A copy waits only where it must: the host could read too early, and MPS after the memory has been freed."""
    return values.to(device, non_blocking=device.type not in ("cpu", "mps"))


def send(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """The arrays on the device after one copy, with floats as float32 and integers as int64."""
    sizes = [-(-array.size * _DTYPES[array.dtype.kind].itemsize // 8) for array in arrays]

    def parts(words: Tensor) -> list[Tensor]:
        return [
            part.view(_DTYPES[array.dtype.kind])[: array.size].view(array.shape)
            for array, part in zip(arrays, words.split(sizes), strict=True)
        ]

    staged = staging(sum(sizes), device)
    for array, part in zip(arrays, parts(staged), strict=True):
        part.numpy()[...] = array
    return parts(moved(staged, device))


def check_usable(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda" and get_worker_info() is not None and torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "CUDA cannot be used in a forked loader worker. Leave device= out and put RandGeodesicBatchd after the "
            "loader, or use ThreadDataLoader(num_workers=0) or multiprocessing_context='spawn'."
        )


def on_device(values: Tensor, device: torch.device | None) -> Tensor:
    check_usable(device)
    return values if device is None else moved(values, device)
