"""Run a fit's registrations: with progress, across processes, and resumably."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed
from tqdm.auto import tqdm

from monai_geoaug.execution.tables import columns, with_rows
from monai_geoaug.io import atomic_path
from monai_geoaug.version import VERSION

type Checkpoint = dict[str, Tensor]

# Batches that each process runs between exchanges: enough to even out their speeds, and few enough to hold.
_TURN = 16


def cache_key(*parts: Any) -> str:
    """A hash of the whole content of nested dataclasses, sequences, dictionaries, tensors and plain values."""
    hashed = hashlib.sha256()

    def add(part: Any) -> None:
        if isinstance(part, Tensor):
            part = part.detach().cpu().numpy()
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            hashed.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        elif is_dataclass(part):
            add([type(part).__name__, *(getattr(part, field.name) for field in fields(part) if field.repr)])
        elif isinstance(part, Mapping):
            add(sorted(part.items()))
        elif isinstance(part, list | tuple):
            hashed.update(f"[{len(part)}".encode())
            for item in part:
                add(item)
        elif isinstance(part, int | float | str | bytes | np.generic | None):
            hashed.update(f"{part!r},".encode())
        else:
            raise TypeError(f"Cannot hash a {type(part).__name__}: its repr may leave out content, or hold an address.")

    add(parts)
    return hashed.hexdigest()


@dataclass(frozen=True)
class Executor:
    """Where a fit's batches run, and where their results are kept."""

    progress: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else distributed.get_rank(self.group)

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else distributed.get_world_size(self.group)

    def bar(self, title: str, total: int, unit: str) -> tqdm:
        return tqdm(desc=title, total=total, unit=unit, disable=not self.progress or self.rank > 0)

    def map[Result](
        self, title: str, task: Callable[[Sequence[int]], Result], items: Sequence[int], batch: int
    ) -> Iterator[tuple[Sequence[int], Result]]:
        """Each batch of items with its ``task``, in order. Every process takes a share, and gets all the results."""
        batches = list(map(list, itertools.batched(items, batch, strict=False)))
        total, step = sum(map(len, batches[self.rank :: self.ranks])), _TURN * self.ranks
        with self.bar(title, total, "scan") as bar:

            def counted(members: Sequence[int]) -> Result:
                result = task(members)
                bar.update(len(members))
                return result

            for turn in itertools.batched(batches, step, strict=False):
                results = map(counted, turn) if self.ranks == 1 else self._shared(counted, turn)
                yield from zip(turn, results, strict=True)

    def _shared[Result](
        self, task: Callable[[Sequence[int]], Result], batches: Sequence[Sequence[int]]
    ) -> list[Result]:
        results, failure = [], None
        try:
            results = [task(members) for members in batches[self.rank :: self.ranks]]
        except Exception as error:
            failure = error  # The others would wait for this process for ever.
        shares: list[Any] = [None] * self.ranks
        distributed.all_gather_object(shares, (failure, results), self.group)
        for reported in (failure, *(share[0] for share in shares)):
            if reported:
                raise reported
        return [shares[n % self.ranks][1][n // self.ranks] for n in range(len(batches))]

    def table[Table](self, title: str, task: Callable[[Sequence[int]], Table], length: int, batch: int) -> Table:
        """A table of ``length`` rows, from a ``task`` that gives any batch of those rows."""
        table: Any = None
        for rows, found in self.map(title, task, range(length), batch):
            table = with_rows(table, length, rows, found)
        return table

    def cached[Table](self, kind: type[Table], compute: Callable[..., Table], *arguments: Any) -> Table:
        """``compute(*arguments)``, from the cache if these very voxels and settings have been seen before."""
        if self.cache_dir is None:
            return compute(*arguments)
        key = cache_key(VERSION, str(torch.__version__), compute.__qualname__, arguments)
        path = Path(self.cache_dir).expanduser() / f"{key}.safetensors"
        with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
            stored = safetensors.torch.load(path.read_bytes())
            if bytes(stored.pop("checksum").tolist()).hex() == cache_key(stored):
                return kind(**stored)
        result = {name: tensor.contiguous() for name, tensor in columns(compute(*arguments)).items()}
        checksum = torch.tensor(list(bytes.fromhex(cache_key(result))), dtype=torch.uint8)
        with atomic_path(path) as temporary:
            temporary.write_bytes(safetensors.torch.save({**result, "checksum": checksum}))
        return kind(**result)

    def cached_together(self, compute: Callable[..., Checkpoint], *arguments: Any) -> Checkpoint:
        """``cached`` for what all processes compute together. They may not share a disk, so the first one's counts."""
        if self.group is None:
            return self.cached(dict, compute, *arguments)

        def told(message: Checkpoint | None = None) -> Checkpoint | None:
            box = [message]
            distributed.broadcast_object_list(box, distributed.get_global_rank(self.group, 0), self.group)
            return box[0]

        def together(*arguments: Any) -> Checkpoint:
            told(None)
            return compute(*arguments)

        if self.rank == 0:
            message = told(self.cached(dict, together, *arguments))
        elif (message := told()) is None:
            compute(*arguments)
            message = told()
        assert message is not None
        return message
