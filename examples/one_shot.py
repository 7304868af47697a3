"""Train a U-Net from one labelled scan, with the shapes and the appearance of unlabelled ones.

    python examples/one_shot.py              # downloads the Decathlon's hippocampus task
    python examples/one_shot.py --data DIR   # DIR has imagesTr and labelsTr, or images and labels

It trains twice, to show what appearance adds to deformation. The data and the loop are hippocampus_unet.py's.
"""

from __future__ import annotations

from collections.abc import Sequence

from hippocampus_unet import AFFINE, KEYS, dice, parse, split, train
from monai.inferers import SlidingWindowInferer
from monai.utils import set_determinism

from monai_geoaug import GeodesicSubspace, GeodesicTTAInferer, RandGeodesicAppearanced, RandGeodesicDeformd


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = parse(__doc__, 1, argv)
    labelled, unlabelled, held_out = split(args)

    model = GeodesicSubspace.fit(labelled + unlabelled, device=args.device)
    options = {"prob": 0.85, "sharpen": True, "spatial_size": args.size, **AFFINE}
    augmentations = {
        "shape": RandGeodesicDeformd(KEYS, model, **options),
        "shape and appearance": RandGeodesicAppearanced(KEYS, model, unlabelled=unlabelled, **options),
    }

    plain = SlidingWindowInferer(args.size, mode="gaussian")
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=args.views, inferer=plain)
    results = {}
    for name, augment in augmentations.items():
        set_determinism(0)
        results[name] = dice(train(labelled, augment, args.steps, args.device), inferer, held_out, args.device)
        print(f"Dice, {name}: {results[name]:.3f}")
    return results


if __name__ == "__main__":
    main()
