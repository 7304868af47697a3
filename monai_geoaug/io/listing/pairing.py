"""Tell from the names of files which label belongs to which image, and which files are the channels of one."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from monai_geoaug.io.listing import words

logger = logging.getLogger(__name__)

type Named = dict[str, str]
"""Paths, by the names of their files without the suffix."""

_CHANNEL = re.compile(r"(.+)_(\d{4})")
_MOST_CHANNELS = 16  # Higher numbers count scans or frames, unless the labels say otherwise.
_USE_A_LIST = "pass a datalist, a table or a list of dictionaries that says what belongs together"


def separated(scans: Named) -> tuple[Named, Named]:
    """The images and the labels among a folder's scans. A word that all their names share marks none of them."""
    shared = min(map(words.marks, scans)) if len(scans) > 1 else 0
    labels = {name: path for name, path in scans.items() if words.marks(name) > shared}
    return {name: path for name, path in scans.items() if name not in labels}, labels


def with_channels(images: Named, labels: Named, *, usual_folder: bool) -> Mapping[str, str | list[str]]:
    """Gather nnU-Net's ``case_0000``, ``case_0001`` into channels, unless those numbers count the cases."""
    labelled, cases, others = set(map(words.case, labels)), defaultdict[str, dict[int, str]](dict), {}
    for name, path in images.items():
        if (match := _CHANNEL.fullmatch(name)) and words.case(name) not in labelled:
            cases[match[1]][int(match[2])] = path
        else:
            others[name] = path
    if not cases or cases.keys() & others.keys():
        return images
    expected = list(range(max(map(len, cases.values()))))
    incomplete = [case for case, channels in cases.items() if list(channels) != expected]
    if not labelled & set(map(words.case, cases)):
        if len(cases) < 2 or len(expected) > _MOST_CHANNELS or 2 * len(incomplete) >= len(cases):
            return images
        if len(cases) < len(expected) and not usual_folder:
            raise ValueError(
                f"{' and '.join([*next(iter(cases.values())).values()][:2])} may be two patients, or two channels "
                f"of one. Put channels in a folder named imagesTr, or {_USE_A_LIST}."
            )
    if incomplete:
        channels = cases[incomplete[0]]
        raise ValueError(
            f"{Path(min(channels.values())).with_name(incomplete[0])} has the channels {list(channels)}, where "
            f"{expected} are expected. Add the missing files, or move this case away."
        )
    return {case: list(own.values()) if len(own) > 1 else own[0] for case, own in cases.items()} | others


def labels_of(images: Mapping[str, object], labels: Named, folder: Path) -> Named:
    """The label of each image that has one. The closest name wins, and a tie is an error."""
    same, longer = defaultdict(list), defaultdict(list)
    for name in images:
        same[words.case(name)].append(name)
        for start in _starts(words.case(name)):
            longer[start].append(name)
    claims: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name, path in labels.items():
        case = words.case(name)
        owners = [[name] if name in images else [], same[case]]
        if words.marks(name):  # case_seg goes with case_ct, and case_liver_mask with case.
            owners += [longer[case], *(same[start] for start in _starts(case))]
        if len(images) == len(labels) == 1 and not any(map(str.isdecimal, case)):
            owners.append(list(images))
        rank, found = next(((rank, found) for rank, found in enumerate(owners) if found), (0, []))
        if len(found) > 1:
            raise ValueError(
                f"{path} may be the label of {found[0]} or of {found[1]}, or those may be channels of one scan. "
                f"Rename it, or {_USE_A_LIST}."
            )
        if found:
            claims[found[0]].append((rank, path))
    for name, (first, *rest) in ((name, sorted(own)) for name, own in claims.items()):
        if rest and rest[0][0] == first[0]:
            raise ValueError(f"{first[1]} and {rest[0][1]} are two labels of {name}. Move one away, or {_USE_A_LIST}.")
    paired = {name: min(own)[1] for name, own in claims.items()}
    if strays := sorted({*labels.values()} - {*paired.values()}):
        message = f"{len(strays)} label(s), such as {strays[0]}, have no image of their own in {folder}."
        if not paired:
            raise ValueError(f"{message} Rename them, or {_USE_A_LIST}.")
        logger.warning("%s They are left out.", message)
    return paired


def _starts(case: tuple[str, ...]) -> list[tuple[str, ...]]:
    """A name cut short before each of its words, longest first. A number is never cut off: it tells cases apart."""
    return [case[:n] for n in reversed(range(len(case))) if not case[n].isdecimal()]
