"""Name the files that ``augment`` writes, so that its folder can be read as a cohort again."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai_geoaug.io import output_suffix, stem
from monai_geoaug.io.files import paths_in, suffix, visible

_FIRST_CHANNEL = "_0000"
_COPY = re.compile(r"(.*_aug\d{3,})(_\d{4})?(\.seg)?")


class Files(NamedTuple):
    """Where one deformed copy of a scan goes."""

    images: list[Path]
    labels: list[Path]
    fields: list[Path]
    record: Path  # Holds the fingerprint of the files that it was made from.

    def paths(self, *, fields: bool = True) -> list[Path]:
        return [*self.images, *self.labels, *(self.fields if fields else ())]


def _is_nnunet(entries: Sequence[Mapping[str, Any]]) -> bool:
    return all(stem(paths_in(entry["image"])[0]).endswith(_FIRST_CHANNEL) for entry in entries)


def case_names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each scan's name. Where files share one, as every ``t1.nii.gz`` does, their folders' names go in front."""
    counts = {len(paths_in(entry["image"])): paths_in(entry["image"])[0] for entry in entries}
    if len(counts) > 1:
        (few, first), (many, second) = sorted(counts.items())[:2]
        raise ValueError(f"{first} has {few} channel file(s), but {second} has {many}. Write them to separate folders.")
    paths = [Path(os.path.abspath(paths_in(entry["image"])[0])) for entry in entries]
    tail = _FIRST_CHANNEL if _is_nnunet(entries) else ""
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


def files_for(entry: Mapping[str, Any], name: str, number: int, folder: Path) -> Files:
    copy = f"{name}_aug{number:03d}"

    def under(key: str) -> list[Path]:
        sources = paths_in(entry.get(key))
        # A lone channel keeps nnU-Net's number only where that was taken off the name.
        numbered = len(sources) > 1 or (key == "image" and not name.endswith(stem(sources[0])))
        return [
            folder / f"{key}s" / f"{copy}{f'_{n:04d}' if numbered else ''}{output_suffix(source)}"
            for n, source in enumerate(sources)
        ]

    warps = [folder / "fields" / f"{copy}_{kind}.nii.gz" for kind in ("warp", "inverse_warp")]
    return Files(under("image"), under("label"), warps, folder / ".sources" / f".{copy}")


def others_in(folder: Path, copies: Sequence[Files]) -> list[Path]:
    """The files in a folder that would be taken for parts of these copies: in another format, or an earlier label."""
    ours = {path for files in copies for path in files.paths()}
    names = {files.record.name[1:].casefold() for files in copies}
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
