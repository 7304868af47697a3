"""The folder of propagated labels, and the records that tell a label corrected by hand from a stale one."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai.data import MetaTensor

from monai_geoaug.execution.executor import cache_key
from monai_geoaug.geometry import Grid
from monai_geoaug.io import atomic_path, files, read_image
from monai_geoaug.io.writing import label_paths, write_label

logger = logging.getLogger(__name__)

_RECORDS = ".propagated"
_NAME = re.compile(r"((.+)-[0-9a-f]{10})(?:_\d{4})?")
_REMEDY = "Give the right one as that scan's label in data, or move the others out of the folder."


class Kept(NamedTuple):
    """A label that is, or may be, a person's work: its scan's name, its files, and its record if it has one."""

    name: str
    paths: list[Path]
    scan: str | None = None
    source: str | None = None


def _checksums(paths: Sequence[Path]) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _identity(image: MetaTensor) -> str:
    return cache_key(image.as_tensor().float(), image.affine.float())


class LabelFolder:
    """Labels named ``scan-hash``, each with a record of its scan and of its bytes as they were written."""

    def __init__(self, path: Path, inputs: Collection[str], examples: Sequence[str]) -> None:
        """``inputs`` are the cohort's own files, which may lie in the same folder. ``examples`` are a true label's."""
        self.path, self._examples, self._given = path, examples, dict[Path, str]()
        own, labels = {Path(each).expanduser().resolve() for each in inputs}, defaultdict(list)
        for file in files.visible(path) if path.is_dir() else ():
            if files.suffix(file) and (match := _NAME.fullmatch(files.stem(file))) and file.resolve() not in own:
                labels[match[1], match[2]].append(file)
        self._kept = [kept for (base, name), paths in labels.items() if (kept := self._if_edited(base, name, paths))]

    def label(self, source: str, image: MetaTensor, key: str, make: Callable[[], MetaTensor | None]) -> Any:
        """The path or paths of a scan's label: a corrected one, the one made under this key, or else a new one."""
        base = f"{files.stem(source)}-{key[:10]}"
        corrected = self._corrected(source, image)
        paths = corrected or label_paths(self.path / base, self._examples, image)
        if not (corrected or all(map(Path.exists, paths))):
            if (label := make()) is None:
                return None
            self._add(label, base, paths, source, image)
        return str(paths[0]) if len(paths) == 1 else list(map(str, paths))

    def _record(self, base: str) -> Path:
        return self.path / _RECORDS / f"{base}.json"

    def _if_edited(self, base: str, name: str, paths: list[Path]) -> Kept | None:
        try:
            record = json.loads(self._record(base).read_bytes())
            written, scan, source = dict(record["files"]), record["scan"], record["source"]
        except FileNotFoundError, ValueError, KeyError, TypeError:
            return Kept(name, paths)
        if _checksums(paths).items() <= written.items():
            return None
        # An editor may have saved it in another format, beside the original.
        converted = [path for path in paths if path.name not in written]
        return Kept(name, converted or [self.path / file for file in written], scan, source)

    def _corrected(self, source: str, image: MetaTensor) -> list[Path] | None:
        """The files of this scan's label, if it was edited by hand or if that cannot be ruled out."""
        if not self._kept:
            return None
        identity, place = _identity(image), os.path.realpath(os.path.expanduser(source))
        found = [kept for kept in self._kept if kept.scan == identity]
        found = [kept for kept in found if kept.source == place] or found
        # Scans in different folders may share a name.
        named = [kept for kept in self._kept if kept.name == files.stem(source)]
        named = [kept for kept in named if kept.source in (None, place) or not os.path.exists(str(kept.source))]
        found = found or [kept for kept in named if _lies_on(kept, image)] or named
        if not found:
            return None
        kept, listed = found[0], ", ".join(str(kept.paths[0]) for kept in found)
        if len(found) > 1:
            raise ValueError(f"{source} has several labels that may have been corrected by hand: {listed}. {_REMEDY}")
        if kept.scan is None and _lies_on(kept, image) and self._given.setdefault(kept.paths[0], place) == place:
            logger.warning(
                "%s has no record and may have been corrected, so it is kept. Delete it to renew it.", listed
            )
        elif kept.scan != identity:
            raise ValueError(
                f"{listed} may have been corrected by hand, but {source} has changed since, or is another scan of "
                "that name. Give the file as its scan's label in data, or move it out of the folder."
            )
        return kept.paths

    def _add(self, label: MetaTensor, base: str, paths: Sequence[Path], source: str, image: MetaTensor) -> None:
        """A label's files are put in place after their record, so none is without one."""
        (self.path / _RECORDS).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path / _RECORDS) as folder:
            write_label(label, self._examples, drafts := [Path(folder, path.name) for path in paths], image)
            place = os.path.realpath(os.path.expanduser(source))
            with atomic_path(self._record(base)) as record:
                record.write_text(json.dumps({"scan": _identity(image), "source": place, "files": _checksums(drafts)}))
            for draft, path in zip(drafts, paths, strict=True):
                os.replace(draft, path)


def _lies_on(kept: Kept, image: MetaTensor) -> bool:
    return Grid.of(read_image(str(kept.paths[0]))).flattened().matches(Grid.of(image).flattened())
