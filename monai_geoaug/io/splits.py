"""Keep held-out scans out: the folds of a cross-validation, and what is marked for validation or testing."""

import numbers
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from monai_geoaug.io import files

type Fold = int | Literal["all"] | None
"""The fold to hold out. ``"all"`` keeps every fold, and None is an error for data that has folds."""

_WHOLE = re.compile(r"(?:fold[ _-]?)?(-?\d+)(?:\.0*)?")


def check_fold(fold: Any) -> None:
    if not (fold is None or fold == "all" or (isinstance(fold, numbers.Integral) and not isinstance(fold, bool))):
        raise ValueError(f'fold must be the number of the fold to hold out, or "all", not {fold!r}.')


def fold_of(entry: Any) -> int | str | None:
    """An entry's fold, whether a table gave it as 2, 2.0 or "2"."""
    text = str(entry.get("fold") if isinstance(entry, Mapping) else None).strip().lower()
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    return None if text in ("", "none", "nan", "na", "<na>") else text


def check_choice(fold: Fold, folds: Collection[int | str], source: object) -> None:
    """Raise unless ``fold`` says what to hold out of data with these folds."""
    listed = ", ".join(sorted(map(str, folds), key=lambda name: (len(name), name))[:20])
    if fold is None and len(folds) > 1:
        raise ValueError(
            f"{source} has the folds {listed}. Pass fold= (--fold in a command) with the one to hold out for "
            'validation, or fold="all" to use them all.'
        )
    if fold not in (None, "all", *folds):
        has = f"the folds {listed}" if folds else "no folds"
        raise ValueError(
            f'fold={fold} would hold nothing out: {source} has {has}. If it is out already, pass fold="all".'
        )


def outside_fold(entries: list[Any], fold: Fold, source: object) -> list[Any]:
    check_choice(fold, {own for entry in entries if (own := fold_of(entry)) is not None}, source)
    if fold in (None, "all"):
        return entries
    if not (kept := [entry for entry in entries if fold_of(entry) != fold]):
        raise ValueError(f"Every scan of {source} is in fold {fold}, which is the one to hold out. Pass the others.")
    return kept


def nnunet_splits(folder: Path) -> Path | None:
    """nnU-Net writes a raw dataset's folds into its folder of preprocessed data."""
    folder = Path(os.path.abspath(folder))
    roots = [os.environ.get("nnUNet_preprocessed"), folder.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    places = [folder, *(Path(root, folder.name) for root in roots if root)]
    return next((path for place in places if (path := place / "splits_final.json").is_file()), None)


def case_of(image: Any) -> str:
    """The name of an image's case, without nnU-Net's channel number."""
    return re.sub(r"_\d{4}$", "", files.stem(files.paths_in(image)[0]))
