"""Plain values: reading numbers as people type them (`1e5`, `50k`), showing and averaging them."""

import numbers
import re
import secrets
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tfagents_lite.errors import SettingsError

_NUMBER = re.compile(r"([+-]?(?:\d++(?:_\d++)*+\.?\d*+|\.\d++)(?:[eE][+-]?\d{1,3})?)\s*+([kKmM]?)")
_DOTTED = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_SUFFIXES = {"": 1, "k": 1000, "m": 1_000_000}
_LONGEST = 1000
# Control characters, lone surrogates, and the marks that reverse the text after them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class DottedNumber(float):
    """A float that was typed like `50.000`, which in much of the world is fifty thousand."""

    def __repr__(self) -> str:
        return f"{self:.3f}"


def read_float(text: str) -> float:
    return DottedNumber(text) if _DOTTED.fullmatch(text) else float(text)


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
    if match is None or len(match[1]) > _LONGEST:
        if "," in value and re.fullmatch(r"[+-]?[\d., ]*", value):
            raise ValueError(
                "a comma could mark decimals or thousands; write 0.5, 50000, 50_000 or 50k"
            )
        raise ValueError("expected a number such as 0.5, 1e-3, 50_000 or 50k")
    number = Decimal(match[1]) * _SUFFIXES[match[2].lower()]
    return int(number) if number == number.to_integral_value() else float(number)


def parse_whole(value: Any) -> Any:
    """As `parse_number`, where a whole number is wanted."""
    if isinstance(value, str | DottedNumber) and _DOTTED.fullmatch(text := str(value).strip()):
        raise ValueError(
            "this is ambiguous, since the dot could mark decimals or thousands; "
            f"write {text.partition('.')[0]} or {text.replace('.', '')}"
        )
    return parse_number(value)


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
Count = Annotated[int, Field(ge=1, lt=_LARGEST), BeforeValidator(parse_whole)]
Whole = Annotated[int, Field(ge=0, lt=_LARGEST), BeforeValidator(parse_whole)]
Sizes = Annotated[tuple[Count, ...], BeforeValidator(_parse_sizes)]


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Validate a count that is passed as an argument, not as a setting."""
    try:
        number = parse_whole(value)
    except ValueError as error:
        raise SettingsError(f"{name}={value!r:.80}: {error}.") from None
    if not isinstance(number, int | float) or number % 1 != 0 or number < minimum:
        raise SettingsError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(number)


def cause_of(error: Mapping[str, Any]) -> str:
    """One of a `pydantic.ValidationError`'s errors, as the end of a sentence."""
    cause = str(error["msg"]).removeprefix("Value error, ")
    return cause.replace("Input should", "it should").rstrip(".")


def printable(text: str, keep: str = "") -> str:
    """`text` with an escape such as `\\r` for each control character that is not in `keep`."""
    return _UNPRINTABLE.sub(lambda x: x[0] if x[0] in keep else ascii(x[0])[1:-1], text)


def score_text(score: float) -> str:
    """At least three significant digits, and every digit before the point."""
    return f"{score:.0f}" if abs(score) >= 99.95 else f"{round(score, 12):#.3g}"


def read_seed(seed: Any) -> int:
    """A user's seed, or a random one for None."""
    return secrets.randbits(31) if seed is None else whole_number("seed", seed, minimum=0)


# For each logged tag, a sum and a count.
Totals = dict[str, tuple[float, float]]


def add_totals(totals: Totals, more: Totals) -> None:
    for tag, (total, count) in more.items():
        before = totals.get(tag, (0.0, 0.0))
        totals[tag] = (before[0] + total, before[1] + count)


def means(totals: Totals) -> dict[str, float]:
    return {tag: float(total / count) for tag, (total, count) in totals.items() if count}
