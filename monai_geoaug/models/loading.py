"""Open a model of any kind."""

import os
from pathlib import Path

from monai_geoaug.io import storage
from monai_geoaug.models import validation
from monai_geoaug.models.base import Model
from monai_geoaug.models.mgaug import MGAug
from monai_geoaug.models.random import RandomGeodesics
from monai_geoaug.models.statistics import ShapeStatistics
from monai_geoaug.models.subspace import GeodesicSubspace

type ModelLike = Model | str | os.PathLike[str] | None

_KINDS: frozendict[str, type[Model]] = frozendict(
    (kind.kind, kind) for kind in (GeodesicSubspace, MGAug, RandomGeodesics, ShapeStatistics)
)
_PRETRAINED = Path(__file__).parent / "pretrained"


def load_model(path_or_name: str | os.PathLike[str]) -> Model:
    """Open a file that ``model.save`` wrote, or a pretrained model by its name.

    Args:
        path_or_name: a file, or ``"brain-t1"`` or ``"hippocampus-mri"``.

    Returns:
        A model of the kind that was saved, which no longer needs the file.

    Raises:
        FileNotFoundError: it is neither.
        ValueError: the file is damaged, is no model, or is of a later format.

    Example::

        model = load_model("brain-t1")
    """
    names = {path.stem: path for path in _PRETRAINED.glob("*.safetensors")}
    path = names.get(path_or_name) if isinstance(path_or_name, str) else None
    path = path or Path(path_or_name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is neither a model file nor one of the pretrained models {sorted(names)}.")
    kind, state, checksum = storage.read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a model of the unknown kind {kind!r}. Upgrade monai-geoaug.")
    try:
        validation.check_state(kind, state)
        model = _KINDS[kind].from_state(state)
        validation.check_draws(model)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is not a valid model: {cause}. Restore it or fit again.") from error
    model.__dict__["fingerprint"] = checksum[:16]
    return model


def as_model(model: ModelLike) -> Model:
    """What any ``model=`` argument stands for."""
    if model is None:
        return RandomGeodesics()
    if not isinstance(model, Model | str | os.PathLike):
        raise TypeError(f"model must be a model, a path, a pretrained name or None, not {type(model).__name__}.")
    return model if isinstance(model, Model) else load_model(model)
