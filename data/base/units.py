"""Quantities with units, as people write them: `20M tokens`, `1h30m`, `500 GB`. GB is 10^9 bytes and GiB is 2^30."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

Unit = Literal["steps", "tokens", "seconds", "tokens per parameter", "%"]
MILLIONTHS = 10**6

_LARGEST = 2**63 - 1
# A comma counts only between groups of three digits, so that the decimal comma of `1,5` is refused, not misread.
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MULTIPLES |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_COUNT = re.compile(rf"({_NUMBER}) *([kmbgt]?|[kmgt]i)")
_PROGRESS = re.compile(r"(.+?) *(step|token)s?")
_RELATIVE = {"%": "%|percent", "tokens per parameter": "tokens? ?(?:per |/ ?)param(?:eter)?s?"}
_BYTES = re.compile(rf"({_NUMBER}) *(?:([kmgtp])(i?)b|b|bytes?)")
_TIME_PART = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ms", Decimal("0.001")),
        ("s sec secs second seconds", Decimal(1)),
        ("m min mins minute minutes", Decimal(60)),
        ("h hr hrs hour hours", Decimal(3600)),
        ("d day days", Decimal(86400)),
        ("w week weeks", Decimal(604800)),
    ]
    for name in names.split()
}


@dataclass(frozen=True)
class Span:
    """An amount of training, in steps, in tokens or in milliseconds of wall time (`seconds` gives those as a float).

    For percent and tokens per parameter, `amount` is in millionths. A run converts those to steps or tokens first.
    """

    amount: int
    unit: Unit

    @property
    def seconds(self) -> float:
        return self.amount / 1000

    def __str__(self) -> str:
        if self.unit in _RELATIVE:
            return f"{Decimal(self.amount) / MILLIONTHS:f} {self.unit}".replace(" %", "%")
        return exact_seconds(self.seconds) if self.unit == "seconds" else f"{self.amount} {self.unit}"


def parse_count(text: str) -> int:
    """`8192`, `8,192`, `1e6`, `20M`, `1.5B`, `10T` or `8Ki`."""
    match = _COUNT.fullmatch(_tidy(text))
    if not match:
        raise ValueError(f"{text!r} is not a count. Write it like 8192, 20M or 1.5B")
    return _whole(_number(match[1]) * _MULTIPLES[match[2]], text)


def parse_size(text: str) -> int:
    """A count such as a sequence length or a width, where some people mean 4,096 by `4k` and others 4,000."""
    count, match = parse_count(text), _COUNT.fullmatch(_tidy(text))
    if match and match[2] in ("k", "m"):
        binary = int(_number(match[1]) * _MULTIPLES[f"{match[2]}i"])
        raise ValueError(
            f"{text!r} could mean {binary} or {count}. Write it out. A run that began with {text} has {count}"
        )
    return count


def parse_bytes(text: str) -> int:
    match = _BYTES.fullmatch(_tidy(text))
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it with a unit, like 500 MB, 1 TB or 64 GiB")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return _whole((_number(match[1]) * (1024 if match[3] else 1000) ** power).to_integral_value(), text)


def parse_seconds(text: str) -> float:
    """`90s`, `10 min`, `1h30m` or `76 days`. A capital M means a million elsewhere, so it is not taken for minutes."""
    rest, total = _tidy(text), Decimal(0)
    while (match := _TIME_PART.match(rest)) and match[2] in _SECONDS:
        total += _number(match[1]) * _SECONDS[match[2]]
        rest = rest[match.end() :]
    if rest or not text.strip() or re.search(r"\d *M\b", text):
        raise ValueError(f"{text!r} is not a time. Write it with a unit, like 90s, 10 min, 1h30m or 2 days")
    return float(total)


def parse_span(text: str, *, time: bool) -> Span:
    """`100 steps` or `20M tokens`, and also a time if `time` is set."""
    if match := _PROGRESS.fullmatch(_tidy(text)):
        return Span(parse_count(match[1]), "steps" if match[2] == "step" else "tokens")
    if time:
        try:
            return Span(round(parse_seconds(text) * 1000), "seconds")
        except ValueError:
            pass
    examples = "100 steps, 20M tokens or 1h" if time else "100 steps or 20M tokens"
    raise ValueError(f"{text!r} needs a unit. Write it like {examples}")


def parse_length(text: str, relative: Unit) -> Span:
    """Steps, tokens, or this relative unit: `1%`, or `20 tokens per parameter`."""
    if not (match := re.fullmatch(rf"({_NUMBER}) *(?:{_RELATIVE[relative]})", _tidy(text))):
        return parse_span(text, time=False)
    if relative == "%" and _number(match[1]) > 100:
        raise ValueError(f"{text!r} is more than the whole")
    return Span(_whole((_number(match[1]) * MILLIONTHS).to_integral_value(), text), relative)


def exact_seconds(seconds: float) -> str:
    """The shortest spelling that parses back to the same time."""
    for suffix, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size and seconds % size == 0:
            return f"{int(seconds // size)}{suffix}"
    return f"{seconds!r}s"


def format_count(count: float) -> str:
    return _scaled(count, ("", "K", "M", "B", "T"), "")


def format_bytes(size: float) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB", "TB", "PB"), " ")


def format_seconds(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "never"
    for suffix, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {suffix}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"


def _scaled(value: float, suffixes: tuple[str, ...], gap: str) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(suffixes) - 1:
        value, power = value / 1000, power + 1
    digits = f"{value:.3g}" if abs(value) < 999.5 else f"{value:,.0f}"
    return f"{digits}{gap}{suffixes[power]}"


def _tidy(text: str) -> str:
    if len(text) > 64:
        raise ValueError(f"a quantity has at most 64 characters, and this one has {len(text):,}")
    return " ".join(text.lower().split())


def _number(digits: str) -> Decimal:
    return Decimal(digits.replace(",", "").replace("_", ""))


def _whole(value: Decimal, text: str) -> int:
    if value > _LARGEST:
        raise ValueError(f"{text!r} is too large: the limit is 2^63 - 1")
    if value != value.to_integral_value():
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)
