"""Read a CSV or TSV file that has a scan's paths in each row."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from monai_geoaug.io import files
from monai_geoaug.io.listing import words

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = ",;\t|"
_NOTHING = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "none", "null"})


def cells(path: Path) -> Iterator[str]:
    """The text of every cell, whichever the delimiter is."""
    text = _text(path)
    return (cell for delimiter in _DELIMITERS for _, row in _rows(text, delimiter) for cell in row)


def entries_in(path: Path, image_key: str, label_key: str) -> list[dict[str, str]]:
    """A dictionary for each row below the header, without its empty cells."""
    header, rows = _table(path, image_key)
    if repeated := [name for name, count in Counter(map(str.casefold, header)).items() if name and count > 1]:
        raise ValueError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    entries = {}
    for line, row in rows:
        if any(row[len(header) :]):
            raise ValueError(f"Line {line} of {path} has more cells than the header. Put its paths in quotes.")
        if any("\n" in cell and any(map(files.suffix, re.split(f"[{_DELIMITERS}\n]", cell))) for cell in row):
            raise ValueError(f"A quotation mark above line {line} of {path} takes in several rows. Close it.")
        if row != header:
            named = zip(header, row, strict=False)
            entries[line] = {name: cell for name, cell in named if name and cell.casefold() not in _NOTHING}
    image = _column(path, header, entries.values(), image_key, "image")
    label = _column(path, header, entries.values(), label_key, "label")
    for line, entry in entries.items():
        if image not in entry:
            raise ValueError(
                f"Line {line} of {path} has nothing under {image or image_key!r}. Fill it in or delete it."
            )
        if not (files.names_file(entry[image]) or os.path.exists(path.parent / entry[image])):
            raise ValueError(f"Line {line} of {path} has {entry[image]!r} under {image!r}, which is no scan's path.")
        entry |= {key: entry[name] for key, name in ((image_key, image), (label_key, label)) if name in entry}
    return list(entries.values())


def _text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise ValueError(f'{path} is not text in UTF-8. Save it as "CSV UTF-8".')
    return text


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        row = [cell.strip() for cell in row]
        is_comment = row[:1] and row[0].startswith("#") and not any(map(files.suffix, row)) and not any(row[1:])
        if any(row) and not is_comment:
            yield reader.line_num, row


def _table(path: Path, image_key: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the first row to name the images' column. A title may do so too, but it is a single cell."""
    text, found = _text(path), []
    for delimiter in _DELIMITERS:
        with files.reading(path):
            rows = list(_rows(text, delimiter))
        for n, (_, row) in enumerate(rows):
            if any(_names(cell, image_key, "image") for cell in row):
                is_exact = words.of(image_key) in map(words.of, row)
                found.append(((sum(map(bool, row)) < 2, not is_exact, n), row, rows, n))
            elif any(map(files.suffix, row)):
                break
    if not found:
        raise ValueError(f"{path} has no column named {image_key!r}. Give it a header row, or check image_key.")
    _, header, rows, n = min(found)
    return header, rows[n + 1 :]


def _names(column: str, key: str, usual: str) -> bool:
    """Whether a column may be the one for this key. A key that is left at its default has its synonyms."""
    if words.of(column) == words.of(key):
        return True
    if key != usual or any(delimiter in column for delimiter in _DELIMITERS):
        return False
    if usual == "label" or words.marks(column):
        return usual == "label" and bool(words.marks(column))
    return words.is_plain(column) and bool(set(words.of(column)) & (words.IMAGE | words.PATH))


def _column(path: Path, header: list[str], entries: Collection[dict], key: str, usual: str) -> str | None:
    with_paths = [name for name in header if any(files.names_file(entry.get(name, "")) for entry in entries)]
    exact = [name for name in header if words.of(name) == words.of(key)]
    found = exact or [name for name in with_paths if _names(name, key, usual)]
    if len(found) > 1:
        raise ValueError(f"In {path}, both {found[0]!r} and {found[1]!r} may be the {usual}s. Set {usual}_key to one.")
    if found and words.part(found[0]) == "held out" and key == usual:
        raise ValueError(f"{path} lists held-out scans under {found[0]!r}. To use them, set {usual}_key to that.")
    return next(iter(found), None)
