"""Fit a small cohort, augment it in a MONAI pipeline, and draw the result. Nothing is downloaded."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from monai.transforms import Compose

from monai_geoaug.cli import arguments
from monai_geoaug.cli.outputs import check_outputs
from monai_geoaug.io import Scan, as_scan
from monai_geoaug.io.phantoms import write_phantoms
from monai_geoaug.models import GeodesicSubspace, Model, load_model
from monai_geoaug.report.cases import listed, template_cases
from monai_geoaug.report.planes import layout_of, plane_through
from monai_geoaug.report.previews import heading_of, sampled
from monai_geoaug.report.slices import Shown, Strip, original, strip
from monai_geoaug.transforms.deform import RandGeodesicDeformd
lazy from monai_geoaug.report import sheet

_PICTURE = "geoaug-demo.png"
_PRETRAINED = "brain-t1"
_SCANS, _SAMPLES = 6, 5
_T_RANGE = (0.5, 1.5)  # The default takes in 0, where there is nothing to see.

_SNIPPET = """\
To train with it:

    from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged
    from monai_geoaug import GeodesicSubspace, RandGeodesicDeformd

    keys = {keys}
    model = GeodesicSubspace.fit(train_files)  # The usual list of dictionaries of paths.
    transform = Compose([
        LoadImaged(keys),
        EnsureChannelFirstd(keys),
        RandGeodesicDeformd(keys, model=model, prob=0.5),
    ])
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help=f"use the first {_SCANS} scans of this folder or datalist")
    arguments.add_output(parser, "FILE", "the picture", _PICTURE)
    arguments.add_fold(parser, "all")
    arguments.add_work(parser)


def run(args: argparse.Namespace) -> None:
    sheet.format_of(args.output)
    entries = listed(args.data, fold=args.fold) if args.data else []
    given = [{"image": entry.image, "label": entry.label} for entry in entries]
    # The demo may be run again: a file of its own name is its own.
    check_outputs([args.output], arguments.inputs_of(args), overwrite=args.overwrite or args.output == Path(_PICTURE))
    with tempfile.TemporaryDirectory() as folder:
        items = given[:_SCANS] or write_phantoms(folder, _SCANS, (72, 80, 48), 2.0)
        print(f"Fitting on {len(items)} {f'of the {len(given)} scans in {args.data}' if given else 'generated scans'}.")
        model = GeodesicSubspace.fit(
            items, label_affine=args.label_affine, device=args.device, seed=args.seed, progress=not args.quiet
        )
        item = max((items[n] for n in model.fitted.targets[0]), key=lambda item: item["label"] is not None)
        scan = as_scan(item["image"], label=item["label"], label_affine=args.label_affine)
        keys = ["image"] if scan.label is None else ["image", "label"]
        heading = f"{heading_of(scan.name) if given else 'A phantom'}, with a model fitted on {len(items)} scans"
        shown = [original(scan), *_augmented(scan, keys, model, args)]
        fitted = strip(heading, scan, shown, plane_through(scan, layout_of(scan)))
    sheet.draw([fitted, _pretrained(args.seed)]).write(args.output)
    print(f"\nThe picture is at {args.output.absolute()}\n")
    print(_SNIPPET.format(keys=str(keys).replace("'", '"')))


def _augmented(scan: Scan, keys: list[str], model: Model, args: argparse.Namespace) -> Iterator[Shown]:
    deform = RandGeodesicDeformd(keys, model=model, prob=1.0, t_range=_T_RANGE, label_affine=args.label_affine)
    pipeline = Compose([deform]).set_random_state(args.seed)
    for n in range(_SAMPLES):
        result = pipeline({"image": scan.source, "label": scan.label_source})
        deformation = deform.deformation_of(result["image"])
        assert deformation is not None  # No call is skipped.
        sample = as_scan(result["image"], scan.name, result["label"], args.label_affine)
        yield Shown(f"sample {n + 1}", sample, deformation)


def _pretrained(seed: int) -> Strip:
    model = load_model(_PRETRAINED)
    (case,) = template_cases(model)
    shown = sampled(model, case, np.random.RandomState(seed), _SAMPLES, _T_RANGE)
    heading = f'The pretrained model "{_PRETRAINED}", on its template (from IXI, CC BY-SA 3.0)'
    return strip(heading, case.scan, shown, plane_through(case.scan, case.layout))
