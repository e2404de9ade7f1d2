"""Mistakes that the user can fix, and the checks that name them."""

import math
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in settings or input. The command line prints it without a traceback."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a value that is not one of `choices`."""
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}.")


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Refuse a value outside `[low, high]`, NaN and infinity included."""
    if not (low <= value <= high and math.isfinite(value)):
        bounds = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} must be {bounds}; got {value}.")


def check_positive(name: str, value: float) -> None:
    """Refuse zero, negative values, NaN and infinity."""
    if not 0 < value < math.inf:
        raise UserError(f"{name} must be a finite number above 0; got {value}.")
