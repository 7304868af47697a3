"""The arguments that several commands share."""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from monai_geoaug.atlas.cohort import FitOptions
from monai_geoaug.io.files import paths_in
from monai_geoaug.io.listing.discovery import files_of, paired_files
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models import GeodesicSubspace, Model, RandomGeodesics, load_model
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.report.cases import listed

DATA = "a folder of scans and labels, a datalist in JSON, a CSV or TSV table of paths, or scan files"


def at_least(least: int, most: int = 100_000) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, not {text!r}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {most:,}")
        return int(text)

    return whole_number


def path(text: str) -> Path:
    return Path(text).expanduser()


def device(text: str) -> torch.device:
    """A device that works. Under torchrun, a bare "cuda" is each process's own card."""
    if text == "cuda" and "LOCAL_RANK" in os.environ:
        text = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        return torch.empty(0, device=text).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {str(error).splitlines()[0].rstrip('.')}") from None


def add_output(parser: argparse.ArgumentParser, metavar: str, what: str, default: str | None = None) -> None:
    what += f" (default: {default})" if default else ""
    parser.add_argument("-o", "--output", type=path, metavar=metavar, default=default, required=not default, help=what)
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")


def add_fold(parser: argparse.ArgumentParser, default: Fold = None) -> None:
    def fold(text: str) -> Fold:
        return "all" if text == "all" else at_least(0)(text)

    usual = f"default: {default}" if default else "data with folds needs it"
    parser.add_argument("--fold", type=fold, default=default, help=f'the fold to hold out, or "all" ({usual})')


def add_work(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--label-affine",
        choices=["image", "own"],
        help="whose header places a label that has its image's shape and another header (default: that is an error)",
    )
    seed = at_least(0, 2**32 - 1)
    parser.add_argument("--seed", type=seed, default=0, help="the same seed gives the same result (default: 0)")
    parser.add_argument("--device", type=device, help="where to register scans, such as cuda (default: cpu)")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help='a model file, a pretrained name such as brain-t1, or "random"')


def add_draws(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", metavar="FILE", help="the label of a single scan file")
    parser.add_argument(
        "--t-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="0 is the scan, 1 its target's shape"
    )
    parser.add_argument("--num-targets", type=at_least(1), metavar="N", help="how many shapes a target mixes")
    parser.add_argument("--references", metavar="DATA", help="a pairwise model's training data, for unseen scans")


def given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    """Those of these options that have a value, as keyword arguments."""
    return {name: value for name in names.split() if (value := getattr(args, name)) is not None}


def model_of(args: argparse.Namespace) -> Model:
    model = RandomGeodesics() if args.model == "random" else load_model(args.model)
    if getattr(args, "references", None) is None:
        return model
    if not (isinstance(model, GeodesicSubspace) and model.strategy == "pairwise"):
        raise ValueError(f"--references is for a pairwise model, which {args.model} is not.")
    return model.with_references(args.references)


def data_of(args: argparse.Namespace, model: Model | None = None) -> Any:
    """The scans that the command names, as ``fit`` takes them, or None if it names none."""
    options = model.fitted.options if isinstance(model, FittedModel) else FitOptions()
    image_key, label_key = (getattr(args, name, getattr(options, name)) for name in ("image_key", "label_key"))
    data = args.data[0] if len(args.data) == 1 else paired_files(args.data, image_key, label_key) or None
    if getattr(args, "label", None) is None:
        return data
    entries = listed(data, model) if data else []
    if len(entries) != 1:
        raise ValueError("--label goes with a single scan. For more, use a folder with images/ and labels/.")
    return [{image_key: entries[0].image, label_key: Path(args.label).absolute()}]


def inputs_of(args: argparse.Namespace) -> Iterator[str]:
    """Every file that the command was pointed at, or that its data names. It is listed only as it is iterated."""
    for name in ("model", "label", "template"):
        yield from paths_in(getattr(args, name, None))
    for name in ("data", "references"):
        for source in paths_in(getattr(args, name, None)):
            yield from files_of(source)
