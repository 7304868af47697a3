"""The ties that a transform has found for unseen scans, shared by all its loader workers in all epochs."""

import contextlib
import os
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import context, reduction
from typing import IO, Any
lazy import fcntl

import numpy as np

from monai_geoaug.placement.tie import Tie

_HEADER = struct.Struct("32sQ")
_MOST_BYTES = 2**32  # Images without a file may never come again, as after a random crop.
_SHARED = sys.platform != "win32"


class TieCache:
    """Packed ties by fingerprint, in one growing temporary file that has no name, and so is gone when the run ends.

    Workers inherit the file or are sent its descriptor. On Windows each process has its own.
    """

    def __init__(self, descriptor: Any = None) -> None:
        file = tempfile.TemporaryFile(buffering=0) if descriptor is None else open(descriptor.detach(), "r+b", 0)  # noqa: SIM115
        self._file: IO[bytes] = file
        weakref.finalize(self, file.close)
        self._places: dict[str, tuple[int, int]] = {}
        self._indexed = 0
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    @contextlib.contextmanager
    def _locked(self, byte: int) -> Iterator[None]:
        """Against threads, and against other processes by one byte of the file. Byte 0 guards the file's position."""
        with self._locks.setdefault((os.getpid(), min(byte, 1)), threading.Lock()):
            if _SHARED:
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, byte)
            try:
                yield
            finally:
                if _SHARED:
                    fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def find(self, fingerprints: Iterable[str]) -> Tie | None:
        """The tie under any of these fingerprints, which are not even computed while there is none."""
        if not self._size():
            return None
        with self._locked(0):
            while self._indexed < self._size():
                self._file.seek(self._indexed)
                name, length = _HEADER.unpack(self._file.read(_HEADER.size))
                self._places[name.decode()] = self._indexed + _HEADER.size, length
                self._indexed += _HEADER.size + length
            for start, length in filter(None, map(self._places.get, fingerprints)):
                self._file.seek(start)
                return Tie.from_tensor(np.frombuffer(bytearray(self._file.read(length)), np.float32))
        return None

    def once(self, fingerprint: str, make: Callable[[], Tie]) -> Tie:
        """The tie under this fingerprint. If there is none, one process makes it while any other waits."""
        with self._locked(1 + int(fingerprint[:7], 16)):
            if (tie := self.find([fingerprint])) is not None:
                return tie
            packed = make().to_tensor()
            record, written = _HEADER.pack(fingerprint.encode(), packed.nbytes) + packed.numpy().tobytes(), 0
            with self._locked(0):
                if (end := self._file.seek(0, os.SEEK_END)) < _MOST_BYTES:
                    with contextlib.suppress(OSError):  # A full disk only costs another registration.
                        written = self._file.write(record)
                    self._file.truncate(end + written * (written == len(record)))
            return Tie.from_tensor(packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> TieCache:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        to_worker = _SHARED and context.get_spawning_popen() is not None
        return TieCache, (reduction.DupFd(self._file.fileno()),) * to_worker
