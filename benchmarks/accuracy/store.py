"""Results on disk, under a hash of every setting that made them, so that a stopped study resumes."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.data import RUNS
from monai_geoaug.io import atomic_path

FOLDER = RUNS / "accuracy"


def path_of(kind: str, settings: Any, suffix: str = ".pt") -> Path:
    key = hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()[:20]
    (FOLDER / kind).mkdir(parents=True, exist_ok=True)
    return FOLDER / kind / f"{key}{suffix}"


def cached(kind: str, settings: Any, compute: Callable[[], Any]) -> Any:
    """The tensors or plain values that ``compute`` returns for these settings."""
    path = path_of(kind, settings)
    if not path.exists():
        result = compute()
        with atomic_path(path) as temporary:
            torch.save(result, temporary)
    return torch.load(path)


def with_defaults(function: Callable[..., Any], given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """``given``, with today's defaults of the named arguments, so that a changed default is a new run."""
    parameters = inspect.signature(function).parameters
    return {**{name: parameters[name].default for name in names}, **given}
