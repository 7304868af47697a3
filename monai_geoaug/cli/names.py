"""Name the files that ``augment`` writes, so that its folder can be read as a cohort again."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from monai_geoaug.io.files import first_path, paths_in, stem, suffix, visible
from monai_geoaug.io.writing import output_suffix
from monai_geoaug.report.cases import Entry

_FIRST_CHANNEL = "_0000"
_COPY = re.compile(r"(.*_aug\d{3,})(_\d{4})?(\.seg)?")


class Copy(NamedTuple):
    """One deformed copy of a scan, and where it goes."""

    entry: Entry
    case_name: str
    number: int
    images: list[Path]
    labels: list[Path]
    fields: list[Path]
    record: Path  # Holds the fingerprint of the files, the model and the options that it was made with.

    def paths(self, *, fields: bool = True) -> list[Path]:
        return [*self.images, *self.labels, *(self.fields if fields else ())]


def copies_of(entries: Sequence[Entry], count: int, folder: Path) -> Iterator[Copy]:
    counts = {len(paths_in(entry.image)): first_path(entry.image) for entry in entries}
    if len(counts) > 1:
        (few, first), (many, second) = sorted(counts.items())[:2]
        raise ValueError(f"{first} has {few} channel file(s), but {second} has {many}. Write them to separate folders.")
    paths = [Path(os.path.abspath(first_path(entry.image))) for entry in entries]
    is_nnunet = all(stem(path).endswith(_FIRST_CHANNEL) for path in paths)
    for entry, case in zip(entries, _case_names(paths, _FIRST_CHANNEL if is_nnunet else ""), strict=True):
        for number in range(count):
            name = f"{case}_aug{number:03d}"
            images = _channels(folder / "images" / name, paths_in(entry.image), numbered=is_nnunet)
            labels = _channels(folder / "labels" / name, paths_in(entry.label), numbered=False)
            fields = [folder / "fields" / f"{name}_{kind}.nii.gz" for kind in ("warp", "inverse_warp")]
            yield Copy(entry, case, number, images, labels, fields, folder / ".sources" / f".{name}")


def _channels(base: Path, sources: Sequence[str], *, numbered: bool) -> list[Path]:
    """Several files get nnU-Net's channel numbers, and a lone one if it is to be ``numbered``."""
    tails = [f"_{n:04d}" if numbered or len(sources) > 1 else "" for n in range(len(sources))]
    return [Path(f"{base}{tail}{output_suffix(source)}") for tail, source in zip(tails, sources, strict=True)]


def _case_names(paths: Sequence[Path], tail: str) -> list[str]:
    """Each scan's name. Where files share one, as every ``t1.nii.gz`` does, their folders' names go in front."""
    for depth in range(max(len(path.parts) for path in paths)):
        names = [
            "_".join([*path.parent.parts[1:][::-1][:depth][::-1], stem(path)]).removesuffix(tail) for path in paths
        ]
        # Some file systems ignore case.
        repeated, count = Counter(name.casefold() for name in names).most_common(1)[0]
        if count == 1:
            return names
    twice = next(path for path, name in zip(paths, names, strict=True) if name.casefold() == repeated)
    raise ValueError(f"{twice} is listed twice, or beside a file of the same name. List it once, or rename one.")


def others_in(folder: Path, copies: Sequence[Copy]) -> list[Path]:
    """The files in a folder that would be taken for parts of these copies: in another format, or an earlier label."""
    ours = {path for copy in copies for path in copy.paths()}
    names = {copy.record.name[1:].casefold() for copy in copies}
    numbered = stem(copies[0].images[0]).endswith(_FIRST_CHANNEL)
    others = []
    for part in filter(Path.is_dir, (folder / "images", folder / "labels")):
        for path in visible(part):
            if path not in ours and suffix(path) and (match := _COPY.fullmatch(stem(path))):
                if match[1].casefold() in names:
                    others.append(path)
                elif part.name == "images" and bool(match[2]) != numbered:
                    raise ValueError(f"{path} and the new copies differ in their channel files. Use another folder.")
    return others
