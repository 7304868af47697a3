"""Send a cohort's item through the deterministic start of the user's pipeline."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from monai.data import get_track_meta, set_track_meta
from monai.transforms import (
    Compose,
    EnsureChannelFirst,
    EnsureChannelFirstd,
    LoadImage,
    LoadImaged,
    MapTransform,
    OneOf,
    RandomizableTrait,
    RandomOrder,
    SomeOf,
    Transform,
)
from monai.transforms.compose import execute_compose

from monai_geoaug.io import files
from monai_geoaug.io.formats.headers import check_file
from monai_geoaug.io.reading import file_layout, read_image

logger = logging.getLogger(__name__)


class Preprocessing:
    """The steps of some transforms before the first random one.

    Args:
        transforms: callables, ``Compose``s or lists of them, in order.
        keys: the image's key, the label's, and a mask's or None.
        of_dataset: the transforms are a dataset's, and so read their own files, by whatever means.
        given_dicts: the items were dictionaries, which is then what a plain function takes.
        labels: whether labels are wanted, and so must be read even where no step lists their key.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        keys: tuple[str, str, Any],
        *,
        of_dataset: bool,
        given_dicts: bool,
        labels: bool,
    ) -> None:
        steps = list(_flattened(transforms))
        cut = next((n for n, step in enumerate(steps) if _is_random(step)), len(steps))
        self.steps, self.keys, self.of_dataset = steps[:cut], keys, of_dataset
        if cut < len(steps) or (of_dataset and steps):
            logger.log(
                logging.WARNING if cut < len(steps) else logging.INFO,
                "Using only the %s before the first random one: %s. Left out: %s.",
                "dataset's transforms" if of_dataset else "transforms",
                _listed(steps[:cut]),
                _listed(steps[cut:]),
            )
        self.on_dicts = any(isinstance(step, MapTransform) for step in steps) or (
            given_dicts and not any(isinstance(step, Transform) for step in steps)
        )
        listed = any(isinstance(step, MapTransform) and keys[1] in step.keys for step in self.steps)
        self._seen: tuple[str, ...] = keys[: 2 if self.on_dicts and (labels or listed) else 1]
        self._seen += keys[2:] * self.on_dicts
        outer = next((each for each in transforms if isinstance(each, Compose)), Compose())
        self.lazy, self.overrides = outer.lazy, outer.overrides

    def __call__(self, item: dict, name: str) -> dict:
        """``item`` after the steps. A file that no step needs stays a path."""
        if not self.steps:
            return item
        image_key, *optional = self.keys
        steps = [_sparing(step, {key for key in optional if key not in item}) for step in self.steps]
        with _tracking_metadata():
            item = item | {key: self._prepared(item[key], key) for key in self._seen if key in item}
            given = item if self.on_dicts else item[image_key]
            try:
                result = execute_compose(given, steps, map_items=False, lazy=self.lazy, overrides=self.overrides)
            except RuntimeError as error:
                raise ValueError(f"The transform failed on {name}: {files.root_cause(error)}.") from error
        if not self.on_dicts:
            return item | {image_key: result}
        if not (isinstance(result, Mapping) and image_key in result):
            raise ValueError(f"The transform must turn {name} into one dictionary with {image_key!r}. Check image_key.")
        return dict(result)

    def _prepared(self, value: Any, key: str) -> Any:
        """What the steps expect under a key: a path, an image as ``LoadImaged`` leaves it, or one channel-first."""
        paths = files.paths_in(value)
        if not paths:
            return copy.deepcopy(value)  # Some transforms work in place.
        if self.of_dataset or self._has(key, LoadImage, LoadImaged):
            for path in paths:
                check_file(path)
            return value
        image = read_image(paths)
        return (file_layout(image, image) if self._has(key, EnsureChannelFirst, EnsureChannelFirstd) else image).float()

    def _has(self, key: str, on_arrays: type, on_dicts: type[MapTransform]) -> bool:
        return any(
            isinstance(step, on_arrays) or (isinstance(step, on_dicts) and key in step.keys) for step in self.steps
        )


def _flattened(transform: Any) -> Iterator[Callable]:
    # Compose.flatten would reseed the user's random transforms.
    if isinstance(transform, Compose) and not isinstance(transform, OneOf | RandomOrder | SomeOf):
        yield from _flattened(transform.transforms)
    elif isinstance(transform, list | tuple):
        for member in transform:
            yield from _flattened(member)
    elif callable(transform):
        yield transform
    else:
        raise TypeError(f"transform must be a callable or a list of them, not {type(transform).__name__}.")


def _is_random(step: Callable) -> bool:
    """Random transforms of other libraries have only their names to show it."""
    return isinstance(step, RandomizableTrait) or type(step).__name__.startswith("Rand")


def _listed(steps: Sequence[Callable]) -> str:
    return ", ".join(getattr(step, "__name__", type(step).__name__) for step in steps) or "none"


def _sparing(step: Callable, keys: set[str]) -> Callable:
    """A step that does not ask for ``keys``. It is a copy, since a loader's threads may be using the original."""
    if isinstance(step, MapTransform) and keys & set(step.keys):
        step = copy.copy(step)
        step.allow_missing_keys = True
    return step


@contextmanager
def _tracking_metadata() -> Iterator[None]:
    """Training scripts switch metadata off for speed, and spatial transforms then lose the geometry."""
    before = get_track_meta()
    set_track_meta(True)
    try:
        yield
    finally:
        set_track_meta(before)
