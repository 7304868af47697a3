"""Learn how a cohort's anatomy varies, and save the model."""

import argparse
import os
import shlex
from dataclasses import replace
from typing import Any

from monai_geoaug.cli import arguments
from monai_geoaug.cli.arguments import given
from monai_geoaug.cli.outputs import check_outputs
from monai_geoaug.geometry import GaussianMetric, Metric, SobolevMetric
from monai_geoaug.models import GeodesicSubspace
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.models.mgaug import MGAug, TrainingSettings
from monai_geoaug.models.mgaug.settings import MOST_MODES, MOST_STEPS
from monai_geoaug.registration import RegistrationSettings
from monai_geoaug.registration.similarity import MEASURES

_DATA = "fold image_key label_key label_affine mask_key id_key class_key channel lesion_labels"
_SHARED = f"{_DATA} max_scans template device cache_dir seed"
_SETTINGS = "similarity regularity label_weight evaluations"
_OWN = {"subspace": "strategy", "mgaug": "num_modes steps"}
_METRICS: dict[str, Metric] = {"gaussian": GaussianMetric(), "sobolev": SobolevMetric()}


def configure(parser: argparse.ArgumentParser) -> None:
    count = arguments.at_least
    parser.add_argument("data", nargs="+", help=arguments.DATA)
    arguments.add_output(parser, "FILE", "the model, such as liver.safetensors")
    arguments.add_fold(parser)
    arguments.add_work(parser)
    parser.add_argument("--cache-dir", type=arguments.path, metavar="DIR", help="lets an interrupted fit resume")

    add = parser.add_argument_group("the model").add_argument
    add("--method", choices=list(_OWN), default="subspace", help="default: subspace")
    add("--strategy", choices=["atlas", "pairwise"], help="for a subspace (default: atlas)")
    add("--num-modes", type=_num_modes, metavar="N", help="the Gaussians in MGAug's mixture (default: auto)")
    add("--steps", type=count(0, MOST_STEPS), metavar="N", help=f"MGAug's steps (default: {TrainingSettings().steps})")
    add("--max-scans", type=count(2, 10**7), metavar="N", help="how many scans may shape the template and be targets")
    add("--template", metavar="FILE", help="an image to use rather than estimate one")

    add = parser.add_argument_group("the data").add_argument
    add("--image-key", default="image", metavar="KEY", help="where a datalist has its images (default: image)")
    add("--label-key", default="label", metavar="KEY", help="where it has its labels (default: label)")
    add("--mask-key", metavar="KEY", help="where it has masks, outside which scans are not compared")
    add("--id-key", metavar="KEY", help="where it has a unique id for each scan")
    add("--class-key", metavar="KEY", help="where it has each scan's class, for one template a class")
    add("--channel", type=count(0), metavar="C", help="which channel to register")
    add("--lesion-labels", type=int, nargs="+", metavar="VALUE", help="label values to leave out of the comparison")

    add, usual = parser.add_argument_group("registration").add_argument, RegistrationSettings()
    add("--similarity", choices=sorted(MEASURES), help=f"default: {usual.similarity}")
    add("--metric", choices=list(_METRICS), help="default: gaussian for a subspace, sobolev for MGAug")
    weights = f"{usual.regularity:g}, or {MGAug.default_settings.regularity:g} for MGAug"
    add("--regularity", type=float, metavar="W", help=f"higher is smoother (default: {weights})")
    add("--label-weight", type=float, metavar="W", help=f"0 ignores labels (default: {usual.label_weight:g})")
    effort = " ".join(map(str, usual.evaluations))
    add("--evaluations", type=count(1), nargs="+", metavar="N", help=f"for each level, coarsest first ({effort})")


def _num_modes(text: str) -> int | str:
    return text if text == "auto" else arguments.at_least(1, MOST_MODES)(text)


def _fitted(data: Any, args: argparse.Namespace) -> FittedModel:
    default = MGAug.default_settings if args.method == "mgaug" else RegistrationSettings()
    settings = replace(default, metric=_METRICS.get(args.metric, default.metric), **given(args, _SETTINGS))
    shared = {"settings": settings, "progress": not args.quiet, **given(args, _SHARED)}
    if args.method == "mgaug":
        return MGAug.fit(data, training=TrainingSettings(**given(args, "steps")), **given(args, "num_modes"), **shared)
    return GeodesicSubspace.fit(data, **given(args, "strategy"), **shared)


def run(args: argparse.Namespace) -> None:
    for method, names in _OWN.items():
        if method != args.method and (stray := list(given(args, names))):
            raise ValueError(f"--{stray[0].replace('_', '-')} is for --method {method}.")
    data, writes = arguments.data_of(args), int(os.environ.get("RANK", 0)) == 0
    if writes:
        check_outputs([args.output], arguments.inputs_of(args), overwrite=args.overwrite)
    model = _fitted(data, args)
    if writes:
        # Another fit may have got there meanwhile.
        check_outputs([args.output], arguments.inputs_of(args), overwrite=args.overwrite)
        model.save(args.output)
        print(f"Wrote {args.output}, fitted on {len(model)} scans.")
        print(f"Check it with: {shlex.join(['monai-geoaug', 'info', str(args.output), *args.data[:1]])}")
