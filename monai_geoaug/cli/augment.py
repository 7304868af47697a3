"""Write deformed copies of scans and their labels, and optionally the displacement fields."""

import argparse
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from monai.data import MetaTensor
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.cli import arguments
from monai_geoaug.cli.names import Files, case_names, files_for, others_in
from monai_geoaug.cli.outputs import check_outputs, files_in
from monai_geoaug.geometry import Deformation
from monai_geoaug.geometry.grid import Grid, flat_axis, transform_points
from monai_geoaug.geometry.images import in_dims, shaped_like, voxels
from monai_geoaug.io import atomic_path, read_image, write_field, write_like
from monai_geoaug.io.files import Kind, paths_in
from monai_geoaug.io.fingerprints import digest, of_path
from monai_geoaug.io.formats.headers import check_exists
from monai_geoaug.io.writing import channel_counts
from monai_geoaug.report.cases import Case, listed, read_case

MAX_SAMPLES, MAX_COPIES = 10_000, 1_000_000
_KEYS: tuple[Literal["image", "label"], ...] = ("image", "label")


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("data", nargs="+", help=arguments.DATA)
    arguments.add_output(parser, "DIR", "the folder for images/, labels/ and fields/")
    parser.add_argument("--resume", action="store_true", help="keep the copies that are complete, and write the rest")
    parser.add_argument(
        "-n", "--num-samples", type=arguments.at_least(1), default=1, metavar="N", help="for each scan (default: 1)"
    )
    parser.add_argument("--fields", action="store_true", help="write both displacement fields, as ITK and ANTs read")
    parser.add_argument(
        "--padding-mode",
        type=_padding,
        default="border",
        metavar="MODE",
        help="border (the default), reflection, zeros, or the image's fill value",
    )
    arguments.add_fold(parser, "all")
    arguments.add_draws(parser)
    arguments.add_work(parser)


def _padding(text: str) -> str | float:
    try:
        return text if text in ("border", "reflection", "zeros") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected border, reflection, zeros or a number, not {text!r}") from None


def run(args: argparse.Namespace) -> None:
    if args.resume and args.overwrite:
        raise ValueError("--resume keeps the copies that --overwrite replaces. Pass one of them.")
    model = arguments.model_of(args)
    Augmenter(model=model, t_range=args.t_range, num_targets=args.num_targets)
    entries = listed(arguments.data_of(args, model), model)
    if args.num_samples > MAX_SAMPLES or len(entries) * args.num_samples > MAX_COPIES:
        raise ValueError(
            f"-n {args.num_samples} for {len(entries)} scan(s) is above the limit of {MAX_SAMPLES:,} copies of a scan, "
            f"or of {MAX_COPIES:,} in all. Ask for fewer."
        )
    for source in _inputs(entries):
        check_exists(source)
    names = case_names(entries)
    plans = [
        {n: files_for(entry, name, n, args.output) for n in range(args.num_samples)}
        for entry, name in zip(entries, names, strict=True)
    ]
    copies = [files for plan in plans for files in plan.values()]
    others = others_in(args.output, copies)
    if others and not args.overwrite:
        raise FileExistsError(f"{others[0]} has the name of a new copy. Pass --overwrite, or choose another output.")
    outputs = [*others, *(path for files in copies for path in files.paths())]
    check_outputs(outputs, arguments.inputs_of(args), overwrite=args.overwrite or args.resume)
    if args.resume:
        plans = [_remaining(entry, plan, args) for entry, plan in zip(entries, plans, strict=True)]
    for path in others:
        path.unlink()
    total = sum(map(len, plans))
    with tqdm(desc="Augmenting", total=total, unit="copy", disable=args.quiet) as bar:
        for entry, name, plan in zip(entries, names, plans, strict=True):
            if not plan:
                continue
            images: dict[str, Any] = {key: read_image(entry[key], key) for key in _KEYS if key in entry}
            case = read_case({**entry, **images}, model, device=args.device, label_affine=args.label_affine)
            for number, files in plan.items():
                # A copy depends on its own name alone, so more scans, more samples or a restart leave it the same.
                rng = np.random.RandomState([args.seed, zlib.crc32(os.fsencode(name)), number])
                draw = model.sample(case.image, rng, tie=case.tie, t_range=args.t_range, num_targets=args.num_targets)
                _write(entry, case, draw, files, args)
                bar.update()
    print(f"Wrote {total} deformed {'copy' if total == 1 else 'copies'} under {args.output}")


def _inputs(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    return files_in({key: entry.get(key) for key in _KEYS} for entry in entries)


def _fingerprint(entry: Mapping[str, Any]) -> str:
    return digest(str(of_path(path)).encode() for path in _inputs([entry]))


def _remaining(entry: Mapping[str, Any], plan: dict[int, Files], args: argparse.Namespace) -> dict[int, Files]:
    for files in plan.values():
        if files.images[0].exists() and files.record.exists() and files.record.read_text() != _fingerprint(entry):
            raise FileExistsError(
                f"Cannot resume: {files.images[0]} was made from another scan or label than those of "
                f"{paths_in(entry['image'])[0]}. Pass --overwrite instead, or choose another output."
            )
    return {n: files for n, files in plan.items() if not all(map(Path.exists, files.paths(fields=args.fields)))}


def _write(
    entry: Mapping[str, Any], case: Case, deformation: Deformation, files: Files, args: argparse.Namespace
) -> None:
    """The old image goes first and the new one comes last, so a kill never pairs it with another draw's label."""
    padding = args.padding_mode
    image = deformation(case.image, "bilinear", padding)
    for path in files.paths():
        path.unlink(missing_ok=True)
    with atomic_path(files.record) as temporary:
        temporary.write_text(_fingerprint(entry))
    if case.label is not None:
        label, start = _deformed_label(case, deformation, padding if isinstance(padding, str) else "zeros")
        _write_channels(label, paths_in(entry["label"]), files.labels, "label", start)
    if args.fields:
        for field, path in zip((deformation, deformation.inverse()), files.fields, strict=True):
            write_field(field, path, image)
    _write_channels(image, paths_in(entry["image"]), files.images, "image")


def _deformed_label(case: Case, deformation: Deformation, padding: str) -> tuple[Tensor, np.ndarray | None]:
    """The label, and the index of its first voxel if it was cropped to its structures and so had to be extended."""
    label, grid = cast(MetaTensor, case.label), cast(Grid, case.scan.label_grid)
    values, inside = in_dims(voxels(label), grid), transform_points(grid.world_to_voxel, case.scan.grid.corners)
    # Voxels that lie within the label's outermost ones, as a finer image's do, are covered already.
    low = np.minimum(np.floor(inside.min(0) + 0.501), 0).astype(int)
    high = np.maximum(np.ceil(inside.max(0) - 0.501) + 1, grid.shape).astype(int)
    start = None
    if tuple(high - low) != grid.shape:
        array = values.numpy()
        padded = np.zeros((len(array), *(high - low)), array.dtype)
        padded[0] = len(array) > 1 and (array.sum(0) == 1).all()  # The background of a one-hot label.
        padded[:, *map(slice, -low, grid.shape - low, strict=True)] = array
        start = np.insert(low, flat_axis(label.shape[1:]), 0) if label.ndim > padded.ndim else low
        values, grid = voxels(padded), grid.window(low, high - low)
    return shaped_like(replace(deformation, source=grid, target=grid)(values, "label", padding), label), start


def _write_channels(
    values: Tensor, originals: Sequence[str], paths: Sequence[Path], kind: Kind, start: np.ndarray | None = None
) -> None:
    """Give each file of a scan its own channels back."""
    counts = channel_counts(originals, len(values), kind)
    for part, original, path in zip(values.split(counts), originals, paths, strict=True):
        write_like(part, original, path, kind, start)
