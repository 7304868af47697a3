"""Write deformed copies of scans and their labels, and optionally the displacement fields."""

import argparse
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug.cli import arguments
from monai_geoaug.cli.names import Files, case_names, files_for
from monai_geoaug.cli.outputs import check_outputs, files_in
from monai_geoaug.geometry import Deformation
from monai_geoaug.io import write_field, write_like
from monai_geoaug.io.files import paths_in
from monai_geoaug.io.headers import check_exists
from monai_geoaug.io.writing import channel_counts
from monai_geoaug.models.base import check_draw_options
from monai_geoaug.report.cases import Case, listed, read_case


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
    check_draw_options(args.t_range, args.num_targets)
    model = arguments.model_of(args)
    entries = listed(arguments.data_of(args, model), model, args.fold)
    inputs = files_in({key: entry.get(key) for key in ("image", "label")} for entry in entries)
    for source in inputs:
        check_exists(source)
    names = case_names(entries)
    plans = [
        {n: files_for(entry, name, n, args.output) for n in range(args.num_samples)}
        for entry, name in zip(entries, names, strict=True)
    ]
    outputs = [path for plan in plans for files in plan.values() for path in files.paths()]
    check_outputs(outputs, arguments.inputs_of(args), overwrite=args.overwrite or args.resume)
    if args.resume:
        plans = [{n: files for n, files in plan.items() if not _complete(files, args)} for plan in plans]
    total = sum(map(len, plans))
    with tqdm(desc="Augmenting", total=total, unit="copy", disable=args.quiet) as bar:
        for entry, name, plan in zip(entries, names, plans, strict=True):
            if not plan:
                continue
            case = read_case(entry, model, device=args.device)
            for number, files in plan.items():
                # A copy depends on its own name alone, so more scans, more samples or a restart leave it the same.
                rng = np.random.RandomState([args.seed, zlib.crc32(os.fsencode(name)), number])
                draw = model.sample(case.image, rng, tie=case.tie, t_range=args.t_range, num_targets=args.num_targets)
                _write(entry, case, draw, files, args)
                bar.update()
    print(f"Wrote {total} deformed {'copy' if total == 1 else 'copies'} under {args.output}")


def _complete(files: Files, args: argparse.Namespace) -> bool:
    return all(path.exists() for path in files.paths(fields=args.fields))


def _write(
    entry: Mapping[str, Any], case: Case, deformation: Deformation, files: Files, args: argparse.Namespace
) -> None:
    """The old image goes first and the new one comes last, so a kill never pairs it with another draw's label."""
    padding = args.padding_mode
    image = deformation(case.image, "bilinear", padding)
    for path in files.paths():
        path.unlink(missing_ok=True)
    if case.label is not None:
        label = deformation(case.label, "label", padding if isinstance(padding, str) else "zeros")
        _write_channels(label, paths_in(entry["label"]), files.labels)
    if args.fields:
        for field, path in zip((deformation, deformation.inverse()), files.fields, strict=True):
            write_field(field, path)
    _write_channels(image, paths_in(entry["image"]), files.images)


def _write_channels(values: Tensor, originals: Sequence[str], paths: Sequence[Path]) -> None:
    """Give each file of a scan its own channels back."""
    counts = channel_counts(originals, len(values))
    for part, original, path in zip(values.split(counts), originals, paths, strict=True):
        write_like(part, original, path)
