"""Draw samples with label outlines, deformed grids and Jacobian maps."""

import argparse

from monai_geoaug.cli import arguments
from monai_geoaug.cli.outputs import check_outputs
from monai_geoaug.report import preview
from monai_geoaug.report.planes import PLANES


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("data", nargs="*", help=f"{arguments.DATA} (default: the model's template)")
    arguments.add_output(parser, "FILE", "the picture: .png, .jpg, .pdf or .svg", "preview.png")
    count = arguments.at_least(1)
    parser.add_argument("-n", "--num-samples", type=count, metavar="N", help="for each scan (default: 5; 7 in a sweep)")
    parser.add_argument("--num-scans", type=count, default=2, metavar="N", help="how many scans (default: 2)")
    parser.add_argument("--sweep", action="store_true", help="follow one geodesic in even steps of t")
    parser.add_argument("--plane", choices=PLANES, help="default: that of thick slices, or else axial")
    parser.add_argument("--channel", type=arguments.at_least(0), metavar="C", help="which channel to show")
    parser.add_argument(
        "--window", type=float, nargs=2, metavar=("LOW", "HIGH"), help="the intensities of black and white"
    )
    arguments.add_draws(parser)
    arguments.add_work(parser)


def run(args: argparse.Namespace) -> None:
    model = arguments.model_of(args)
    data = arguments.data_of(args, model)
    check_outputs([args.output], arguments.inputs_of(args), overwrite=args.overwrite)
    options = "num_scans num_samples sweep t_range num_targets plane channel window seed label_affine device"
    preview(model, data, args.output, progress=not args.quiet, **arguments.given(args, options))
    print(f"Wrote {args.output}")
