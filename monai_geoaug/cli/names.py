"""Name the files that ``augment`` writes, so that its folder can be read as a cohort again."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai_geoaug.io import output_suffix, stem
from monai_geoaug.io.files import paths_in

_FIRST_CHANNEL = "_0000"


class Files(NamedTuple):
    """Where one deformed copy of a scan goes."""

    images: list[Path]
    labels: list[Path]
    fields: list[Path]

    def paths(self, *, fields: bool = True) -> list[Path]:
        return [*self.images, *self.labels, *(self.fields if fields else ())]


def _is_nnunet(entries: Sequence[Mapping[str, Any]]) -> bool:
    return all(stem(paths_in(entry["image"])[0]).endswith(_FIRST_CHANNEL) for entry in entries)


def case_names(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each scan's name. Where files share one, as every ``t1.nii.gz`` does, their folders' names go in front."""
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
    return Files(under("image"), under("label"), warps)
