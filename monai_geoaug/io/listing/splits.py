"""Keep held-out scans out: the folds of a cross-validation, and what is marked for validation or testing."""

import logging
import numbers
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from monai_geoaug.io import files
from monai_geoaug.io.listing import datalists, words

logger = logging.getLogger(__name__)

type Fold = int | Literal["all"] | None
"""The fold to hold out. ``"all"`` keeps every fold, and None is an error for data that has folds."""

_SPLIT_FILES = ("split.json", "splits.json")
_LIST_FOLDERS = (".", "split", "splits", "lists", "ImageSets/Segmentation")
_FOLD_KEYS = frozenset({"fold", "kfold", "cvfold", "foldid", "foldidx", "foldindex", "foldnumber"})
_SPLIT_KEYS = frozenset({"split", "subset", "partition", "datasplit"})
_PART_KEYS = _SPLIT_KEYS | {"set", "phase", "section", "fold"}
_FLAGS = frozendict({"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False})
_WHOLE = re.compile(r"(?:fold[ _-]?)?(-?\d+)(?:[.,]0*)?(?:e\+?0+)?")


def check_fold(fold: Any) -> None:
    if not (fold is None or fold == "all" or (isinstance(fold, numbers.Integral) and not isinstance(fold, bool))):
        raise ValueError(f'fold must be the number of the fold to hold out, or "all", not {fold!r}.')


def _under(entry: Any, keys: Collection[str]) -> list[str]:
    """What an entry says under these keys, however they are spelled. An empty cell of a table says nothing."""
    pairs = entry.items() if isinstance(entry, Mapping) else []
    found = [str(value).strip() for key, value in pairs if "".join(words.of(str(key))) in keys]
    return [text for text in found if text.lower() not in ("", "none", "nan", "na", "<na>")]


def _fold_of(entry: Any) -> int | str | None:
    """An entry's fold, whether a table gave it as 2, 2.0 or "2"."""
    for text in _under(entry, _FOLD_KEYS):
        if not words.part(text):
            return int(match[1]) if (match := _WHOLE.fullmatch(text.lower())) else text
    return None


def _check_choice(fold: Fold, folds: Collection[int | str], source: object) -> None:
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
    _check_choice(fold, {own for entry in entries if (own := _fold_of(entry)) is not None}, source)
    if fold in (None, "all"):
        return entries
    if not (kept := [entry for entry in entries if _fold_of(entry) != fold]):
        raise ValueError(f"Every scan of {source} is in fold {fold}, which is the one to hold out. Pass the others.")
    return kept


def _split_keys(entries: list[Any]) -> set[str]:
    """The keys, whatever their names, under which some entries say "train" and others "val" or "test"."""
    parts = defaultdict(set)
    for key, value in (pair for entry in entries if isinstance(entry, Mapping) for pair in entry.items()):
        if isinstance(value, str) and words.is_plain(value):
            parts["".join(words.of(str(key)))].add(words.part(value))
    return {key for key, found in parts.items() if found >= {"training", "held out"}}


def _is_flagged(entry: Any) -> bool:
    """Whether it has a true ``is_valid`` or a false ``is_train``, as fastai's tables have."""
    flags = {"isval": True, "isvalid": True, "isvalidation": True, "istest": True, "istrain": False}
    return any(_FLAGS.get(text.lower()) is held_out for key, held_out in flags.items() for text in _under(entry, [key]))


def not_marked(entries: list[Any], source: object) -> list[Any]:
    """The entries that no key such as ``"split"`` marks for validation or testing."""
    keys = _PART_KEYS | _split_keys(entries)
    strict = [
        key
        for key in _SPLIT_KEYS
        if any(words.part(text) == "training" for own in entries for text in _under(own, [key]))
    ]

    def is_held_out(entry: Any) -> bool:
        # Beside "train", a part of any other name, such as "external", is not for training, unless it is "unlabelled".
        if any(words.part(text) != "training" and "label" not in text.lower() for text in _under(entry, strict)):
            return True
        return _is_flagged(entry) or "held out" in map(words.part, _under(entry, keys))

    kept = [entry for entry in entries if not is_held_out(entry)]
    if 0 < len(kept) < len(entries):
        _tell(len(entries) - len(kept), source)
    return kept


def _tell(count: int, source: object) -> None:
    logger.warning("%s holds out %d scan(s) for validation or testing. They are left out.", source, count)


def nnunet_splits(folder: Path) -> Path | None:
    """nnU-Net writes a raw dataset's folds into its folder of preprocessed data. A split file may list folds too."""
    for path in filter(Path.is_file, (folder / name for name in _SPLIT_FILES)):
        content = datalists.read(path)
        if isinstance(content, list) and any(datalists.section(own, "held out") for own in content):
            return path
    folder = Path(os.path.abspath(folder))
    roots = [os.environ.get("nnUNet_preprocessed"), folder.parent.parent / "nnUNet_preprocessed"]  # noqa: SIM112
    places = [folder, *(Path(root, folder.name) for root in roots if root)]
    return next((path for place in places if (path := place / "splits_final.json").is_file()), None)


def of_nnunet_fold(items: list[dict], path: Path, fold: Fold, image_key: str) -> list[dict]:
    """The scans that nnU-Net trains on in this fold."""
    folds = datalists.read(path)
    if not (isinstance(folds, list) and folds and all(datalists.section(own, "training") for own in folds)):
        raise ValueError(f'{path} must list folds, each with the cases under "train" and "val". Let nnU-Net write it.')
    _check_choice(fold, range(len(folds)), path)
    if fold == "all":
        return items
    parts = _parts(items, folds[fold or 0], path, image_key)
    if not (kept := [item for item, part in zip(items, parts, strict=True) if part == "training"]):
        raise ValueError(f"{path} names none of the scans for training. Is it another dataset's?")
    return kept


def split_files(folder: Path) -> list[Path]:
    """A folder's ``split.json``, and its lists such as ``train.txt`` and ``val_list.txt``."""
    texts = (path for place in _LIST_FOLDERS for path in sorted((folder / place).glob("*.txt")))
    lists = [path for path in texts if words.is_plain(path.stem) and words.part(path.stem)]
    return [*filter(Path.is_file, (folder / name for name in _SPLIT_FILES)), *lists]


def for_training(items: list[dict], folder: Path, image_key: str) -> list[dict]:
    """The scans of a folder that none of its ``split_files`` holds out."""
    paths = split_files(folder)
    has_training_list = any(words.part(path.stem) == "training" for path in paths)
    for path in paths:
        if path.suffix == ".json":
            items = not_listed(items, datalists.read(path), path, image_key, must_match=True)
    if lists := [path for path in paths if path.suffix == ".txt"]:
        content = {path.stem: datalists.names_in(path) for path in lists}
        items = not_listed(items, content, folder / "*.txt", image_key, must_match=has_training_list)
    return items


def not_named(items: list[dict], folder: Path, image_key: str) -> list[dict]:
    """Leave out ``val_01.nii`` beside ``train_01.nii``, and ``testA/`` beside ``trainA/``."""
    parts = [words.part(os.path.relpath(files.first_path(item[image_key]), folder)) for item in items]
    if not {"training", "held out"} <= set(parts):
        return items
    _tell(parts.count("held out"), folder)
    return [item for item, part in zip(items, parts, strict=True) if part != "held out"]


def not_listed(items: list[dict], content: Any, path: Path, image_key: str, *, must_match: bool = False) -> list[dict]:
    """The scans that are in none of the validation and test sections of a file's content."""
    if not datalists.section(content, "held out"):
        return items
    parts = _parts(items, content, path, image_key)
    if must_match and not any(parts):
        raise ValueError(
            f"{path} names none of the scans beside it, so those for validation cannot be told. Make it list the "
            "names of their files, or pass a list of the training scans."
        )
    if not (kept := [item for item, part in zip(items, parts, strict=True) if part != "held out"]):
        raise ValueError(f"{path} holds out every scan for validation or testing. Pass a list of those for training.")
    if len(kept) < len(items):
        _tell(len(items) - len(kept), path)
    return kept


def _parts(items: list[dict], content: Any, path: Path, image_key: str) -> list[words.Part | None]:
    """The section that lists each scan most exactly, by its path or by its name. Holding out wins a tie."""
    listed: dict[str, words.Part] = {}
    parts: tuple[words.Part, ...] = ("training", "held out")
    for part in parts:
        for entry in datalists.section(content, part):
            for text in datalists.texts(entry.get(image_key) if isinstance(entry, dict) else entry):
                place = Path(datalists.locate(text, path.parent))
                is_path = bool(re.search(r"[/\\]", text)) or os.path.exists(place)
                listed[_without_suffix(place) if is_path else files.stem(text)] = part
    names = (_names_of(files.first_path(item.get(image_key))) for item in items)
    return [next((listed[name] for name in own if name in listed), None) for own in names]


def _without_suffix(path: Path) -> str:
    return os.path.join(os.path.realpath(path.parent), files.stem(path))


def case_of(image: str) -> str:
    """The name of an image without nnU-Net's channel number."""
    return re.sub(r"_\d{4}$", "", files.stem(image))


def _names_of(image: str) -> Iterator[str]:
    """What a list may call this scan, the most exact first: its path, its name, its case, and then its patient."""
    if not image:
        return
    folder, name = os.path.split(_without_suffix(Path(image)))
    for own in (name, case_of(image)):
        yield from (os.path.join(folder, own), own)
    yield from (name[: cut.start()] for cut in reversed(list(re.finditer(r"[-_. ]", name))))
    for parent in (Path(folder), Path(folder).parent):
        yield from (str(parent), parent.name)
