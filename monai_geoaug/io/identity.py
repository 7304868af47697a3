"""Which scan an image is: the fingerprints that a fit records, and those under which an image is looked up."""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from monai.data import MetaTensor
from monai.data.utils import is_no_channel

from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, file_name, in_dims, voxels
from monai_geoaug.geometry.probes import Probes
from monai_geoaug.geometry.provenance import kept_metadata, loaded_grid
from monai_geoaug.io import files, fingerprints
from monai_geoaug.io.reading import read_image

_THUMBNAIL_VOXELS = 10_000


class Thumbnail(NamedTuple):
    """A file as ``read_image`` gives it: its grid, some of its voxels, and two fingerprints of them all.

    ``frames`` is how many of its channels may each be a scan. Those of a colour picture are one.
    """

    grid: Grid
    probes: Probes
    voxels: str
    content: str
    frames: int


def thumbnail(path: str) -> Thumbnail | None:
    """None for a file that is gone, or that only the user's own reader opens."""
    fingerprint = fingerprints.of_path(path)
    return _thumbnail(os.path.expanduser(path), fingerprint) if fingerprint else None


@functools.lru_cache(maxsize=1024)
def _thumbnail(path: str, fingerprint: str) -> Thumbnail | None:
    try:
        image = read_image(path)
        grid = Grid.of(image).flattened()
    except ValueError:
        return None
    probes = Probes.of(in_dims(voxels(image), grid), grid, _THUMBNAIL_VOXELS)
    is_colour = grid.dims == 2 and len(image) in (3, 4) and files.suffix(path) not in (*files.NIFTI, ".nrrd")
    return Thumbnail(grid, probes, fingerprints.of_voxels(image), next(contents(image)), 1 if is_colour else len(image))


def contents(image: Image) -> Iterator[str]:
    """A fingerprint of the voxels whatever their header, then one for each other order that a file may give them."""
    values = voxels(image).detach().cpu()
    array = (values.float() if values.is_floating_point() else values).numpy().squeeze()
    for order in itertools.permutations(range(array.ndim)):
        for steps in itertools.product((1, -1), repeat=array.ndim):
            view = array.transpose(order)[tuple(slice(None, None, step) for step in steps)]
            yield fingerprints.salted(fingerprints.of_voxels(view), "content")


def _is_slice(image: Image) -> bool:
    loaded = loaded_grid(image)
    return loaded is not None and loaded.dims == 3 and sum(size > 1 for size in image.shape[1:]) < 3


def frame_shown(image: Image, file: Thumbnail) -> int:
    """Which of its file's frames an image's first channel shows."""
    grid = Grid.of(image)
    grid = grid if grid.dims == file.grid.dims else grid.flattened()
    return (
        int(file.probes.likeness(image, grid, [np.eye(grid.dims + 1)]).argmax()) if grid.dims == file.grid.dims else 0
    )


def _by_content(image: Image, file: Thumbnail) -> str:
    """The same for any file with these voxels and this header. Of several frames it names the one that is shown."""
    if file.frames == 1 or not kept_metadata(image):
        return file.voxels
    return fingerprints.salted(file.voxels, f"frame {frame_shown(image, file)}")


def file_fingerprints(image: Image) -> Iterator[str]:
    """Those that take no look at the voxels: of the image's file, and of all the frames of that."""
    if file := fingerprints.of_path(file_name(image)):
        yield file
        if isinstance(image, MetaTensor) and not is_no_channel(image.meta.get("original_channel_dim", math.nan)):
            yield fingerprints.salted(file, f"{len(image)} frames")


def fingerprints_of(image: Image) -> Iterator[str]:
    """The fingerprints under which a fit may have recorded this image, cheapest first."""
    yield from file_fingerprints(image)
    if isinstance(image, np.ndarray) or image.is_cpu:
        yield fingerprints.of_voxels(image)
    if not _is_slice(image) and (small := thumbnail(file_name(image))):
        yield _by_content(image, small)


def fingerprints_from_file(path: str, image: Image) -> list[str]:
    """The fingerprints that an image has from its file, which stands for it only if it holds no other frames."""
    file, small = fingerprints.of_path(path), thumbnail(path)
    if file is None or small is None:
        return [file] if file else []
    whole = (
        [file]
        if small.frames == 1
        else [fingerprints.salted(file, f"{len(image)} frames")] * (small.frames == len(image))
    )
    return [*whole, _by_content(image, small)]


def origin_of(file: str) -> str:
    """What a fit records of any file that a part of a scan came from. It is for leak checks, and gives no tie."""
    return fingerprints.salted(file, "origin")


def recorded_fingerprints(given: Image | None, path: str, image: Image) -> list[str]:
    """What a fit records of a scan that it was ``given`` in memory or as a ``path``, and that became ``image``.

    A file stands for the scan only if it holds no other, as a series of frames or a volume that was sliced does. The
    last fingerprint is that of ``contents``.
    """
    names = [fingerprints.of_voxels(each) for each in (given, image) if each is not None]
    names += [] if _is_slice(image) else fingerprints_from_file(path, image)
    file, small = fingerprints.of_path(path), thumbnail(path)
    names += [origin_of(file)] if file else []
    names += [small.content] if small else []
    content = small.content if small and given is None else next(contents(image if given is None else given))
    return [*dict.fromkeys(names), content]
