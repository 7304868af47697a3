"""Segment from a few labelled scans and more unlabelled ones, with MGAug frozen and with MGAug learning jointly.

python examples/mgaug_segmentation.py                             # on generated phantoms
python examples/mgaug_segmentation.py --data DIR --size 36 52 40  # on DIR/images and DIR/labels, with like names
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, NormalizeIntensityd, ResizeWithPadOrCropd

from monai_geoaug import JointSettings, MGAug, train_jointly
from monai_geoaug.io.phantoms import write_phantoms

KEYS = ["image", "label"]


def compare(files: Sequence[dict[str, str]], arguments: argparse.Namespace) -> dict[str, float]:
    labelled, cohort, size = arguments.labelled, arguments.labelled + arguments.unlabelled, arguments.size
    train = [*files[:labelled], *({"image": item["image"]} for item in files[labelled:cohort])]
    preprocess = Compose(
        [
            LoadImaged(KEYS, allow_missing_keys=True),
            EnsureChannelFirstd(KEYS, allow_missing_keys=True),
            NormalizeIntensityd("image"),
            ResizeWithPadOrCropd(KEYS, size, allow_missing_keys=True),
        ]
    )
    test = [preprocess(item) for item in files[cohort : cohort + arguments.tested]]
    if not test:
        raise SystemExit(f"All {len(files)} scans would be trained on. Lower --labelled or --unlabelled.")
    classes = int(max(preprocess(item)["label"].max() for item in files[:labelled])) + 1
    device = "cuda" if torch.cuda.is_available() else "cpu"

    model = MGAug.fit(train, device=device)
    joint = JointSettings(batch_size=2, translate_range=(3,) * len(size))
    scores = {}
    for name, settings in {"frozen": replace(joint, augmenter_steps=0), "joint": joint}.items():
        torch.manual_seed(0)
        network = UNet(len(size), 1, classes, (8, 16, 32), (2, 2), num_res_units=1).to(device)
        optimizer = torch.optim.Adam(network.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
        train_jointly(
            model,
            network,
            train,
            task="segmentation",
            transform=preprocess,
            optimizer=optimizer,
            scheduler=scheduler,
            steps=arguments.steps,
            settings=settings,
        )
        dice = DiceMetric(include_background=False, num_classes=classes)
        with torch.no_grad():
            for item in test:
                dice(network.eval()(item["image"][None].to(device)).argmax(1, True).cpu(), item["label"][None])
        scores[name] = float(torch.as_tensor(dice.aggregate()))
        print(f"Dice with MGAug {name}: {scores[name]:.3f}")
    return scores


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--size", type=int, nargs="+", default=[32, 36, 28], help="multiples of four")
    parser.add_argument("--labelled", type=int, default=3)
    parser.add_argument("--unlabelled", type=int, default=17)
    parser.add_argument("--tested", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args(argv)
    if arguments.data:
        names = sorted(path.name for path in (arguments.data / "images").glob("[!.]*"))
        return compare([{key: str(arguments.data / f"{key}s" / name) for key in KEYS} for name in names], arguments)
    with tempfile.TemporaryDirectory() as folder:
        count = arguments.labelled + arguments.unlabelled + arguments.tested
        return compare(write_phantoms(folder, count, arguments.size), arguments)


if __name__ == "__main__":
    main()
