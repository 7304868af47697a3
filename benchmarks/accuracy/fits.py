"""The study's models. Only training scans reach a fit, and only the labels of those that count as labelled."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from benchmarks.accuracy import store
from benchmarks.accuracy.cohorts import Cohort
from monai_geoaug import GeodesicSubspace, MGAug, Model, RegistrationSettings, load_model


def fitted(
    cohort: Cohort, kind: str, unlabelled: int | None = None, guesses: Mapping[str, str] | None = None, **changes: Any
) -> Model:
    """An ``"atlas"``, ``"pairwise"`` or ``"mgaug"`` model.

    Args:
        cohort: the scans.
        kind: which of the three.
        unlabelled: how many of the unlabelled scans to use; by default all.
        guesses: for their image files, the files of predicted labels, to guide their registration.
        changes: to a subspace's registration settings.
    """
    settings = RegistrationSettings(**changes)
    key = [asdict(cohort), kind, unlabelled, settings.config(), *([guesses] if guesses else [])]
    path = store.path_of("models", key, ".safetensors")
    if not path.exists():
        data, shared = cohort.mixed(unlabelled), {"cache_dir": store.FOLDER / "registrations", "progress": False}
        data = [item if "label" in item or not guesses else {**item, "label": guesses[item["image"]]} for item in data]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* registered poorly")
            if kind == "mgaug":
                MGAug.fit(data, **shared).save(path)  # type: ignore[arg-type]
            else:
                GeodesicSubspace.fit(data, strategy=kind, settings=settings, **shared).save(path)  # type: ignore[arg-type]
    return load_model(path)
