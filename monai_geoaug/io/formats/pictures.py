"""Pictures and TIFF: their palettes, depths, orientations and pages."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import PILReader
from PIL import Image, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from monai_geoaug.io import files
from monai_geoaug.io.formats import sitk

# The axes along which ITK, and so LoadImaged, flips a TIFF of each orientation. It never transposes one.
_FLIPS = {2: (0,), 3: (0, 1), 4: (1,), 6: (0,), 7: (0, 1), 8: (1,)}
_TIFF_TAGS = (
    *(Tag.BitsPerSample, Tag.Compression, Tag.PhotometricInterpretation),
    *(Tag.ImageDescription, Tag.Orientation, Tag.Software),
)
_PNG_HEADER = 33
_FEW_PAGES = 4


def tiff_tags(path: str) -> dict[int, Any]:
    """The first page's tags, which Pillow can parse even where it cannot decode the pixels."""
    with open(path, "rb") as file:
        start = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if 43 in start[2:4] else start[:8])
        file.seek(tags.next)
        tags.load(file)
        return {tag: tags[tag] for tag in _TIFF_TAGS if tag in tags}


def read(path: str, kind: files.Kind) -> tuple[np.ndarray, dict]:
    """A PNG, JPEG or BMP."""
    with Image.open(path) as picture:
        if picture.format == "PNG" and (frames := getattr(picture, "n_frames", 1)) > 1:
            raise ValueError(f"it is an animation of {frames} frames. Save each frame as a picture of its own")
        array, meta = PILReader().get_data(_in_colours(picture) if kind == "image" else picture)
        # Pillow keeps only 8 bits of a colour.
        if kind and picture.format == "PNG" and array.ndim == 3 and files.head(path, 25)[24] == 16:
            array = sitk.read(path)[0]
        # JPEG rings around the edges of a black and white mask, and each of those greys would be a class.
        if kind == "label" and picture.format == "JPEG" and array.max() > 127 and (abs(array - 127.5) > 48).all():
            array = (array > 127).astype(np.uint8) * 255
    return array, meta


def _in_colours(picture: Image.Image) -> Image.Image:
    """Indices into a palette cannot be interpolated."""
    if picture.mode not in ("P", "PA", "CMYK"):
        return picture
    is_grey = picture.mode == "P" and not np.ptp(np.reshape(picture.getpalette() or [], (-1, 3)), axis=1).any()
    return picture.convert("RGBA" if picture.has_transparency_data else "L" if is_grey else "RGB")


def _needs_pillow(tags: Any) -> bool:
    """ITK turns these into RGBA, or garbles them: a palette, CMYK, one bit, grey with alpha, a turned picture."""
    return (
        tags.get(Tag.PhotometricInterpretation) in (3, 5)
        or tags.get(Tag.BitsPerSample, (1,)) in ((1,), (8, 8))
        or tags.get(Tag.Orientation, 1) != 1
    )


def read_tiff(path: str, kind: files.Kind) -> tuple[np.ndarray, np.ndarray, int]:
    """The (*spatial, *channels) pixels in ITK's order, their affine, and how many axes are spatial."""
    tags, header = tiff_tags(path), sitk.header(path)
    affine, pages = sitk.affine_of(header), (*header.GetSize(), 1)[2]
    if _needs_pillow(tags):
        with open(path, "rb") as file, Image.open(file) as picture:
            planes = [_page(picture, page, kind, tags.get(Tag.Orientation, 1)) for page in range(pages)]
        array = np.stack(planes, 2) if pages > 1 else planes[0]
    else:
        array = sitk.read(path)[0]
    if pages > 1 and _are_slices(pages, tags):
        return array, affine, 3
    return array, affine[np.ix_([0, 1, -1], [0, 1, -1])], 2


def _page(picture: Image.Image, page: int, kind: files.Kind, orientation: int) -> np.ndarray:
    picture.seek(page)
    shown = np.asarray(picture if kind == "label" and picture.mode == "P" else _in_colours(picture))
    return shown.swapaxes(0, 1) if orientation < 5 else shown[::-1, ::-1] if orientation in (6, 8) else shown


def _are_slices(pages: int, tags: Any) -> bool:
    """Pages are slices, or else channels or frames, as ImageJ, OME or tifffile describe them."""
    description = str(tags.get(Tag.ImageDescription, ""))
    slices = re.search(r'\b(?:slices=|SizeZ=")(\d+)', description)
    if (slices and int(slices[1]) == pages) or tags.get(Tag.Software) == "InsightToolkit":
        return True
    has_depth = bool(int(slices[1]) > 1 if slices else re.search(r'"axes": "\w*Z', description))
    if re.search(r'\b(channels=|frames=|Size[CT]=")(?!1\b)|"axes": "\w*[CT]\w*YX', description):
        if has_depth:
            raise ValueError("its pages mix slices with channels or frames. Save it as NIfTI or NRRD")
        return False
    if pages <= _FEW_PAGES and not has_depth:
        raise ValueError(
            f"it does not say whether its {pages} pages are channels, frames or slices. Save a volume as NIfTI or "
            "NRRD, and channels as a file each"
        )
    return True


def write(array: np.ndarray, original: str, example: str, path: Path, indexed: bool) -> None:
    """Write a PNG or BMP that is shown and placed as the picture ``original`` is, in the colours of ``example``."""
    if array.ndim == 3 and array.dtype == np.uint16:
        sitk.write(array, np.diag([-1.0, -1, 1]), 2, path)
        content = re.sub(rb"(?s)\A(.{33})\0\0\0.sCAL.*?(?=.{4}IDAT)", rb"\1", path.read_bytes())  # Ours follows.
    else:
        content = _encoded([_picture(array, example, indexed)], path)
    extra = io.BytesIO()
    if files.suffix(path) == ".png" and files.suffix(original) in files.PICTURES:
        with Image.open(original) as source:
            orientation, spacing = source.getexif().get(Tag.Orientation), sitk.header(original).GetSpacing()
        if orientation:
            (exif := Image.Exif())[Tag.Orientation] = orientation
            PngImagePlugin.putchunk(extra, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
        if spacing != (1, 1):  # ITK takes a JPEG's from its dpi, and a PNG's from this chunk, which Pillow omits.
            PngImagePlugin.putchunk(extra, b"sCAL", b"\1%r\0%r" % spacing[:2])
    path.write_bytes(content[:_PNG_HEADER] + extra.getvalue() + content[_PNG_HEADER:])


def write_tiff(
    array: np.ndarray, affine: np.ndarray, dims: int, original: str, example: str, path: Path, indexed: bool
) -> None:
    """Write a TIFF that is turned as ``original`` is, with the palette or the kind of pages of ``example``."""
    orientation = tiff_tags(original).get(Tag.Orientation, 1) if files.suffix(original) in files.TIFF else 1
    tags = tiff_tags(example) if files.suffix(example) in files.TIFF else None
    pages = array.shape[2] if dims == 3 else (*sitk.header(example).GetSize(), 1)[2] if tags else 1
    options: dict[str, Any] = {"tiffinfo": {Tag.Orientation: orientation}, "compression": "tiff_adobe_deflate"}
    if dims == 2 and tags and pages > 1:
        is_film = re.search(r'(frames=|SizeT=")(?!1\b)|"axes": "T', tags.get(Tag.ImageDescription, ""))
        options["description"] = f"ImageJ=1.11a\nimages={pages}\n{'frames' if is_film else 'channels'}={pages}\n"
    elif orientation != 1 or array.dtype == bool or (tags and _needs_pillow(tags)):
        options |= {"description": f"ImageJ=1.11a\nimages={pages}\nslices={pages}\n"} if pages > 1 else {}
    else:
        return sitk.write(array, affine, dims, path)
    planes = np.moveaxis(np.flip(array, _FLIPS.get(orientation, ())).reshape(*array.shape[:2], pages, -1), 2, 0)
    pictures = [_picture(plane[..., 0] if plane.shape[2] == 1 else plane, example, indexed) for plane in planes]
    dpi = tuple(25.4 / np.linalg.norm(affine[:-1, :2], axis=0))
    path.write_bytes(_encoded(pictures, path, dpi=dpi, save_all=True, **options))
    return None


def _picture(array: np.ndarray, example: str, indexed: bool) -> Image.Image:
    """With the example's palette, if it has one and the values are ``indexed`` into it."""
    picture = Image.fromarray(array.swapaxes(0, 1))
    if files.suffix(example) not in (*files.PICTURES, *files.TIFF):
        return picture
    with Image.open(example) as source:
        if (source.mode, picture.mode) == ("CMYK", "RGBA"):
            return Image.frombytes("CMYK", picture.size, picture.tobytes()).convert("RGB")
        if indexed and (source.mode, picture.mode) == ("P", "L"):
            picture.putpalette(source.getpalette() or [])
        if source.mode == picture.mode:
            picture.info = {key: source.info[key] for key in ("transparency", "icc_profile") if key in source.info}
    return picture


def _encoded(pages: list[Image.Image], path: Path, **options: Any) -> bytes:
    """In memory, because Pillow does not notice when a full disk takes only a part of its last block."""
    content = io.BytesIO()
    pages[0].save(content, Image.registered_extensions()[files.suffix(path)], append_images=pages[1:], **options)
    return content.getvalue()
