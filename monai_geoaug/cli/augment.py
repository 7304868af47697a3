"""Write deformed copies of scans and their labels, and optionally the displacement fields."""

import argparse
import itertools
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
from monai.data import MetaTensor
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug.augment.augmenter import Augmenter
from monai_geoaug.cli import arguments
from monai_geoaug.cli.names import Copy, copies_of, others_in
from monai_geoaug.cli.outputs import check_outputs
from monai_geoaug.execution.executor import cache_key
from monai_geoaug.geometry import Deformation
from monai_geoaug.geometry.grid import Grid, transform_points
from monai_geoaug.geometry.images import in_dims, shaped_like, voxels
from monai_geoaug.io import Scan, atomic_path, read_image
from monai_geoaug.io.files import Kind, check_exists, first_path, paths_in
from monai_geoaug.io.fingerprints import of_path
from monai_geoaug.io.writing import split_by_file, write_field, write_label, write_like
from monai_geoaug.models import Model
from monai_geoaug.report.cases import Entry, listed, read_case

MAX_SAMPLES, MAX_COPIES = 10_000, 1_000_000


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
    for source in (path for entry in entries for path in entry.paths):
        check_exists(source)
    copies = list(copies_of(entries, args.num_samples, args.output))
    others = others_in(args.output, copies)
    if others and not args.overwrite:
        raise FileExistsError(f"{others[0]} has the name of a new copy. Pass --overwrite, or choose another output.")
    outputs = [*others, *(path for copy in copies for path in copy.paths())]
    check_outputs(outputs, arguments.inputs_of(args), overwrite=args.overwrite or args.resume)
    copies = [copy for copy in copies if not (args.resume and _is_complete(copy, model, args))]
    for path in others:
        path.unlink()
    with_progress = tqdm(copies, "Augmenting", unit="copy", disable=args.quiet)
    for entry, own in itertools.groupby(with_progress, lambda copy: copy.entry):
        in_colour = entry._replace(image=read_image(entry.image, "image"))
        scan, tie, _ = read_case(in_colour, model, device=args.device, label_affine=args.label_affine)
        for copy in own:
            # A copy depends on its own name alone, so more scans, more samples or a restart leave it the same.
            rng = np.random.RandomState([args.seed, zlib.crc32(os.fsencode(copy.case_name)), copy.number])
            deformation = model.sample(scan.source, rng, tie=tie, t_range=args.t_range, num_targets=args.num_targets)
            _write(copy, scan, deformation, _recipe(entry, model, args), args)
    print(f"Wrote {len(copies)} deformed {'copy' if len(copies) == 1 else 'copies'} under {args.output}")


def _recipe(entry: Entry, model: Model, args: argparse.Namespace) -> str:
    """A fingerprint of all that decides a copy, apart from its name."""
    options = args.seed, args.t_range or model.t_range, args.num_targets, args.padding_mode, args.label_affine
    return cache_key(list(map(of_path, entry.paths)), model.fingerprint, options)


def _is_complete(copy: Copy, model: Model, args: argparse.Namespace) -> bool:
    if copy.images[0].exists() and copy.record.exists() and copy.record.read_text() != _recipe(copy.entry, model, args):
        raise FileExistsError(
            f"Cannot resume: {copy.images[0]} was made from another scan or label than {first_path(copy.entry.image)}, "
            "or with another model or other options. Repeat those, pass --overwrite, or choose another output."
        )
    return all(map(Path.exists, copy.paths(fields=args.fields)))


def _write(copy: Copy, scan: Scan, deformation: Deformation, recipe: str, args: argparse.Namespace) -> None:
    """The old image goes first and the new one comes last, so a kill never pairs it with another draw's label."""
    padding = args.padding_mode
    image = deformation(scan.source, "bilinear", padding)
    for path in copy.paths():
        path.unlink(missing_ok=True)
    with atomic_path(copy.record) as temporary:
        temporary.write_text(recipe)
    if copy.labels:
        _write_label(copy, scan, deformation, padding if isinstance(padding, str) else "zeros")
    if args.fields:
        for field, path in zip((deformation, deformation.inverse()), copy.fields, strict=True):
            write_field(field, path, image)
    _write_channels(image, paths_in(copy.entry.image), copy.images, "image")


def _write_label(copy: Copy, scan: Scan, deformation: Deformation, padding: str) -> None:
    """A label keeps its grid, unless it was cropped to its structures: on its image's they have room to move."""
    originals, grid = paths_in(copy.entry.label), cast(Grid, scan.label_grid)
    label, image = cast(MetaTensor, scan.label_source), cast(MetaTensor, scan.source)
    values, corners = in_dims(voxels(label), grid), transform_points(grid.world_to_voxel, scan.grid.corners)
    # Voxels that lie within the label's outermost ones, as a finer image's do, are covered already.
    if (corners > -0.501).all() and (corners < np.subtract(grid.shape, 0.499)).all():
        deformed = replace(deformation, source=grid, target=grid)(values, "label", padding)
        _write_channels(shaped_like(deformed, label), originals, copy.labels, "label")
        return
    extended = Deformation.affine(grid).onto(scan.grid)(values, "label", "zeros")
    if len(values) > 1 and (values.numpy().sum(0) == 1).all():  # A one-hot label has a channel for the background.
        extended.numpy()[0] += ~extended.numpy().any(0)
    deformed = deformation(extended, "label", padding).reshape(-1, *image.shape[1:])
    write_label(MetaTensor(deformed, image.affine), originals, copy.labels, image)


def _write_channels(values: Tensor, originals: Sequence[str], paths: Sequence[Path], kind: Kind) -> None:
    """Give each file of a scan its own channels back."""
    for part, original, path in zip(split_by_file(values, originals, kind), originals, paths, strict=True):
        write_like(part, original, path, kind)
