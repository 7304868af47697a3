"""Train a U-Net from one labelled scan, with the shapes and the appearance of unlabelled ones.

    python examples/one_shot.py              # downloads the Decathlon's hippocampus task
    python examples/one_shot.py --data DIR   # DIR has imagesTr and labelsTr, or images and labels

It trains three times: on deformations alone, with lent appearance, and with propagated labels. The data and the loop
are hippocampus_unet.py's.
"""

import tempfile
from collections.abc import Sequence

from hippocampus_unet import AFFINE, KEYS, dice, parse, split, train
from monai.inferers import SlidingWindowInferer
from monai.utils import set_determinism

from monai_geoaug import (
    GeodesicSubspace,
    GeodesicTTAInferer,
    RandGeodesicAppearanced,
    RandGeodesicDeformd,
    propagate_labels,
)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = parse(__doc__, 1, argv)
    labelled, unlabelled, held_out = split(args)

    model = GeodesicSubspace.fit(labelled + unlabelled, device=args.device)
    options = {"prob": 0.85, "sharpen": True, "spatial_size": args.size, **AFFINE}
    deform = RandGeodesicDeformd(KEYS, model, **options)
    plain = SlidingWindowInferer(args.size, mode="gaussian")
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=args.views, inferer=plain)

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        propagated = propagate_labels(labelled + unlabelled, folder, device=args.device)
        recipes = {
            "shape": (labelled, deform),
            "shape and appearance": (labelled, RandGeodesicAppearanced(KEYS, model, unlabelled=unlabelled, **options)),
            "shape and propagated labels": (labelled + propagated, deform),
        }
        for name, (files, augment) in recipes.items():
            set_determinism(0)
            results[name] = dice(train(files, augment, args.steps, args.device), inferer, held_out, args.device)
            print(f"Dice, {name}: {results[name]:.3f}")
    return results


if __name__ == "__main__":
    main()
