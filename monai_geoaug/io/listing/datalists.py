"""Read a datalist in JSON, and find the files that a list names."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from monai_geoaug.io import files
from monai_geoaug.io.listing import words


def read(path: Path) -> Any:
    with files.reading(path):
        return json.loads(path.read_bytes())  # From bytes, json skips a byte-order mark.


def names_in(path: Path) -> list[str]:
    """The scan in each line of a text file. A label or a class may follow it."""
    with files.reading(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    return [*lines, *(line.replace(",", " ").split()[0] for line in lines)]


def section(content: Any, part: words.Part) -> list[Any]:
    """The entries for training, which are all those of a bare list, or the entries that are held out."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) and part == "training" else []
    found = {name: own for name, own in content.items() if isinstance(own, list) and words.part(name) == part}
    if part == "held out":
        return [entry for own in found.values() for entry in own]
    plain = [own for name, own in found.items() if words.is_plain(name) and not words.marks(name)]
    return found.get("training") or found.get("train") or next(iter(plain), [])


def texts(content: Any) -> Iterator[str]:
    """Every string, at any depth."""
    if isinstance(content, dict | list | tuple):
        for member in content.values() if isinstance(content, dict) else content:
            yield from texts(member)
    elif isinstance(content, str):
        yield content


def locate(value: Any, folder: Path) -> Any:
    """A relative path starts from the list's folder, or else from the working folder. What is no path stays."""
    if isinstance(value, list):
        return [locate(member, folder) for member in value]
    if not (isinstance(value, str) and value and (files.names_file(value) or os.path.exists(folder / value))):
        return value
    typed = os.path.expanduser(value.replace("\\", "/"))
    return typed if os.path.exists(typed) and not os.path.exists(folder / typed) else str(folder / typed)


def scans_named(names: Iterable[str], folder: Path) -> Iterator[str]:
    """The scans that exist among what a list says, with or without nnU-Net's channel numbers."""
    for path in (locate(name, folder) for name in set(names)):
        if os.path.isdir(path) or (os.path.isfile(path) and files.is_scan(Path(path))):
            yield path
        elif suffix := files.suffix(path):
            yield from glob.glob(f"{glob.escape(path[: -len(suffix)])}_[0-9][0-9][0-9][0-9].*")


def located(item: dict, folder: Path, keys: tuple[str, str]) -> dict:
    """Under other keys than the image's and the label's, such as a mask's, only a scan that exists is a path."""

    def is_scan(value: Any) -> bool:
        return isinstance(value, str) and bool(files.suffix(value)) and os.path.exists(locate(value, folder))

    return {key: locate(value, folder) if key in keys or is_scan(value) else value for key, value in item.items()}
