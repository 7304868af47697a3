"""How MGAug's networks are sized and trained."""

import math
import numbers
from dataclasses import dataclass
from typing import Any


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def check_numbers(settings: Any, *, counts: dict[str, int], positive: tuple[str, ...]) -> None:
    """Check a frozen dataclass's numbers, and make them Python's own, which JSON can hold."""
    for name, least in counts.items():
        object.__setattr__(settings, name, whole(name, getattr(settings, name), least))
    for name in positive:
        value = getattr(settings, name)
        if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
        object.__setattr__(settings, name, float(value))


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The optimiser's defaults are the paper's (Hossain and Zhang, section IV-B).

    Attributes:
        steps: Adam steps for each template's network. Zero keeps the warm start from the registered momenta.
        batch_size: scans a step, over all processes together.
        learning_rate: where the cosine schedule starts.
        noise: lambda of equation 11, for intensities on [0, 1].
        latent_size: the most dimensions of x. It has no more than half as many as there are scans.
        epsilon_size: the dimensions of epsilon.
        hidden_size: the width of each hidden layer.
        max_modes: the most modes that ``num_modes="auto"`` tries.
    """

    steps: int = 200
    batch_size: int = 16
    learning_rate: float = 1e-3
    noise: float = 0.02
    latent_size: int = 16
    epsilon_size: int = 4
    hidden_size: int = 32
    max_modes: int = 10

    def __post_init__(self) -> None:
        sizes = "batch_size", "latent_size", "epsilon_size", "hidden_size", "max_modes"
        check_numbers(self, counts={"steps": 0, **dict.fromkeys(sizes, 1)}, positive=("learning_rate", "noise"))
