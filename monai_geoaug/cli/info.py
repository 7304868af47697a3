"""Say what a model holds, how well each scan registered, and how far it moves anatomy."""

import argparse

from monai_geoaug.cli import arguments
from monai_geoaug.report import summarise


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("data", nargs="*", help="the data that it was fitted on, to name the scans by")


def run(args: argparse.Namespace) -> None:
    print(summarise(arguments.model_of(args), arguments.data_of(args)))
