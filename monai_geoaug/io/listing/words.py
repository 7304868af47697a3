"""The words by which people mark a file, a folder or a column as an image, a label, or a part of a split."""

import functools
import re
from typing import Literal

IMAGE = frozenset({"image", "images", "img", "imgs", "imaging", "scan", "scans", "volume", "volumes", "vol"})
LABEL = frozenset(
    {"label", "labels", "labelmap", "labelmaps", "lbl", "mask", "masks", "annotation", "annotations"}
    | {"seg", "segs", "segm", "dseg", "aseg", "segmentation", "segmentations", "gt", "gts", "truth", "groundtruth"}
)
PATH = frozenset({"path", "paths", "filepath", "file", "files", "filename"})
_TRAINING = frozenset({"train", "training", "tr"})
_HELD_OUT = frozenset(
    {"val", "valid", "validate", "validation", "dev", "eval", "evaluation", "va", "vl"}
    | {"test", "testing", "ts", "holdout", "heldout", "held", "tune", "tuning"}
)
_FILLER = PATH | {"ground", "out", "set", "data", "list", "dir", "name"}
_GLUED = re.compile(r"\b(images|labels|masks)(tr|ts|val?)\b")

type Part = Literal["training", "held out"]


@functools.lru_cache(1024)
def of(name: str) -> tuple[str, ...]:
    """A name's words and numbers in lower case: ``Case01_labelMap`` has case, 01, label and map."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return tuple(re.findall(r"\d+|[^\W\d_]+", _GLUED.sub(r"\1 \2", spaced)))


def marks(name: str) -> int:
    """How many of a name's words say that it is a label."""
    found = of(name)
    # Two letters turn up by chance in a random id.
    is_chance = len(found) > 3 and "gt" not in re.split(r"[\W_]", name.casefold())
    return sum(word in LABEL and not (word == "gt" and is_chance) for word in found)


def case(name: str) -> tuple[str, ...]:
    """The words that an image's name and its label's have in common."""
    return tuple(word for word in of(name) if not (word in IMAGE or word in LABEL or word in ("ground", "dcm")))


def part(name: str) -> Part | None:
    """The part of a split that a name such as ``imagesTs`` or ``val_files`` speaks of."""
    found = set(of(name))
    return "training" if found & _TRAINING else "held out" if found & _HELD_OUT else None


def is_plain(name: str) -> bool:
    """Whether a name says what it holds and no more, as ``train_masks`` does and ``scan_01`` does not."""
    return bool(of(name)) and set(of(name)) <= IMAGE | LABEL | _TRAINING | _HELD_OUT | _FILLER
