"""Numbers as people type them: `1e5`, `100_000`, `50k`, `64,64`."""

import numbers
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tfagents_lite.errors import SettingsError

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*([kKmM]?)")
_SUFFIXES = {"": 1, "k": 1000, "m": 1_000_000}


def parse_number(value: Any) -> Any:
    """Turn text or a NumPy scalar into a Python number; leave the rest to the validator."""
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, str):
        return value
    match = _NUMBER.fullmatch(value.strip().replace("\N{MINUS SIGN}", "-"))
    if match is None:
        if re.fullmatch(r"[+-]?[\d., ]*,[\d., ]*", value):
            raise ValueError(
                "a comma could mark decimals or thousands; write 0.5, 50000, 50_000 or 50k"
            )
        raise ValueError("expected a number such as 0.5, 1e-3, 50_000 or 50k")
    number = Decimal(match[1]) * _SUFFIXES[match[2].lower()]
    return int(number) if number == number.to_integral_value() else float(number)


def _parse_sizes(value: Any) -> Any:
    if isinstance(value, str):
        text = value.strip().strip("[]()")
        parts = [part for part in re.split(r"[,x;\s]+", text) if part]
        if any(re.fullmatch(r"0\d+", part) for part in parts):
            raise ValueError("commas separate layers here; write 1024, not 1,024")
        return parts
    return [value] if isinstance(value, numbers.Number) else value


def _parse_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


_LARGEST = 2**53
Word = BeforeValidator(_parse_word)
Flag = Annotated[bool, Word]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(parse_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(parse_number)]
Fraction = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), BeforeValidator(parse_number)]
Count = Annotated[int, Field(ge=1, lt=_LARGEST), BeforeValidator(parse_number)]
Whole = Annotated[int, Field(ge=0, lt=_LARGEST), BeforeValidator(parse_number)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_parse_sizes)]


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Validate a count that is passed as an argument, not as a setting."""
    try:
        number = parse_number(value)
    except ValueError as error:
        raise SettingsError(f"{name}={value!r}: {error}.") from None
    if not isinstance(number, int | float) or number % 1 != 0 or number < least:
        raise SettingsError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(number)
