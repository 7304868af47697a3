"""Keep compiled kernels on disk, for many processes at once.

Numba's own cache has one index for a kernel's signatures, which processes corrupt when they write it together. Here
each signature has its own file, which appears whole. So nobody waits for a lock, and a bad file is only a miss.
"""

import contextlib
import functools
import pickle
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


@functools.cache
def _sources() -> int:
    """Numba looks only at a kernel's own file, and would miss a change to a helper or a constant in another."""
    folder = Path(__file__).parent
    return zlib.crc32(
        b"".join(path.read_bytes() for path in (*sorted(folder.glob("*.py")), folder.parent / "plain.py"))
    )


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, _sources()).to_bytes(4)


def _digest(value: Any) -> str:
    return f"{zlib.crc32(str(value).encode()):08x}"


class KernelCache(FunctionCache):
    """One kernel's files. Making it raises ``RuntimeError`` if no folder is writable."""

    def _path(self, context: Any, signature: str) -> Path:
        machine = _digest((context.codegen().magic_tuple(), numba.__version__))
        return Path(self.cache_path, f"{self._impl.filename_base}.{machine}.{signature}.nbc")

    def _read(self, path: Path, context: Any) -> Any:
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content[:4] != _checksum(content[4:]):
            return None
        # Of the compiler, a compiled kernel needs only this. Numba would set up all of it, which takes far longer.
        rtsys.initialize(context)
        return self._impl.rebuild(context, pickle.loads(content[4:]))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return self._read(self._path(target_context, _digest(tuple(sig))), target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        content, path = serialize.dumps(self._impl.reduce(data)), self._path(data.target_context, _digest(tuple(sig)))
        with contextlib.suppress(OSError):  # On a full disk, the next process compiles too.
            self._impl.locator.ensure_cache_path()
            with self._cache_file._open_for_write(str(path)) as file:
                file.write(_checksum(content) + content)

    def others(self, context: Any, known: list[tuple]) -> Iterator[Any]:
        """The kernel as it was compiled for each signature but the ``known`` ones."""
        pattern, skipped = self._path(context, "*"), {self._path(context, _digest(one)) for one in known}
        for path in set(pattern.parent.glob(pattern.name)) - skipped:
            if compiled := self._read(path, context):
                yield compiled
