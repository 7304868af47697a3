"""Fit the pretrained models and write their cards: GEOAUG_DATA=... python -m scripts.pretrain [names]."""

import sys
import textwrap
from pathlib import Path

import torch
from monai.transforms import Lambdad

from benchmarks.data import VENTRICLES, files
from monai_geoaug import GeodesicSubspace, RegistrationSettings, ShapeStatistics
from monai_geoaug.io.files import stem

FOLDER = Path(__file__).parents[1] / "monai_geoaug" / "models" / "pretrained"


def brain(card: dict[str, str]) -> ShapeStatistics:
    """Ventricles are thin and vary most, so their labels guide. The settings were chosen on the validation heads."""
    ventricles = Lambdad("label", lambda label: torch.isin(label, label.new_tensor(VENTRICLES)).float())
    settings = RegistrationSettings(regularity=15, evaluations=(15, 20, 20))
    model = GeodesicSubspace.fit(files("ixi-head"), transform=ventricles, settings=settings)
    return ShapeStatistics.of(model, 10, card, guided=True, spread=1.2)


def hippocampus(card: dict[str, str]) -> ShapeStatistics:
    return ShapeStatistics.of(GeodesicSubspace.fit([item["image"] for item in files("hippocampus")]), 64, card)


MODELS = {
    "brain-t1": (
        "ixi-head",
        brain,
        {
            "anatomy": "The adult head in T1-weighted MRI, with or without the skull, in any orientation.",
            "data": "20 heads from IXI, downsampled to 2 mm and without their faces. Automatic labels of their "
            "lateral ventricles guided the registration; no label is in the file.",
            "credit": "Images from the IXI project (EPSRC GR/S21533/02), https://brain-development.org/ixi-dataset/. "
            "Downsampling and labels by CBICA, University of Pennsylvania (GitHub CBICA/NiChart_Project), obtained "
            "under the licence of its Section of Biomedical Image Analysis.",
            "licence": "CC BY-SA 3.0, as IXI is.",
        },
    ),
    "hippocampus-mri": (
        "hippocampus",
        hippocampus,
        {
            "anatomy": "A crop of about 35 x 50 x 35 mm around one hippocampus, in T1-weighted MRI.",
            "data": "140 crops from Task04 of the Medical Segmentation Decathlon, at 1 mm. No labels were used.",
            "credit": "Scans by Vanderbilt University Medical Center. Antonelli et al., The Medical Segmentation "
            "Decathlon, Nature Communications 2022, doi:10.1038/s41467-022-30695-9.",
            "licence": "CC BY-SA 4.0, as that task is.",
        },
    ),
}


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        data_set, fit, card = MODELS[name]
        images = [item["image"] for item in files(data_set)]
        seen = f"Listed in {name}.md, beside the model in the package. Do not report test figures on them."
        model = fit({**card, "cases seen": seen})
        model.save(FOLDER / f"{name}.safetensors")
        sections = {
            **card,
            "content": f"A mean template, and the mean and {model.components} principal modes of the deformations "
            "from it. The file holds no one's scan, shape or identifier.",
            "cases seen": ", ".join(sorted(map(stem, images))),
        }
        text = "".join(f"\n## {title.capitalize()}\n\n{textwrap.fill(body, 120)}\n" for title, body in sections.items())
        (FOLDER / f"{name}.md").write_text(f"# {name}\n{text}")


if __name__ == "__main__":
    main()
