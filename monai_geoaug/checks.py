"""Check the numbers that a caller gives."""

import math
import numbers
from typing import Any


def whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def check_numbers(settings: Any, *, counts: dict[str, tuple[int, int]], positive: tuple[str, ...]) -> None:
    """Check a frozen dataclass's numbers, and make them Python's own, which JSON can hold."""
    for name, limits in counts.items():
        object.__setattr__(settings, name, whole(name, getattr(settings, name), *limits))
    for name in positive:
        value = getattr(settings, name)
        if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
        object.__setattr__(settings, name, float(value))
