"""Dates and times as files spell them: in ISO 8601, or by a `strptime` format."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

UNIX = "%s"  # the format of seconds since 1970, which `strptime` lacks
EPOCH = datetime(1970, 1, 1)
USUAL_DAYS = ("%m/%d/%Y", "%d/%m/%Y", "%Y/%m/%d", "%d.%m.%Y")  # the commonest spellings other than ISO 8601

_ISO_START = re.compile(r"\d{4}-|\d{8}(T|$)")
_DAYS = (
    *USUAL_DAYS,
    *("%Y.%m.%d", "%m-%d-%Y", "%d-%m-%Y", "%Y-%m-%d"),
    *("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_MONTHS = ("%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# The common spellings. Where dots part the numbers, the day comes first.
_FORMATS = (*(day + time for day in _DAYS for time in _TIMES), *_MONTHS)


def parse(text: str, format: str | None = None) -> datetime:
    """Raises ValueError. ISO 8601 is read beside any format that cannot be mistaken for it."""
    try:
        if format == UNIX:
            return EPOCH + timedelta(seconds=float(text))
        if format:
            return datetime.strptime(text, format)
    except (ValueError, OverflowError):
        if format and format.startswith("%Y-%d"):
            raise ValueError(text) from None
    if not _ISO_START.match(text):
        raise ValueError(text)
    return datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)


def seconds(moment: datetime) -> float:
    """Since 1970. A time with no zone counts as UTC."""
    return (moment - EPOCH.replace(tzinfo=moment.tzinfo and UTC)).total_seconds()


def reads(format: str | None, texts: Sequence[str]) -> bool:
    try:
        return all(parse(text, format) for text in texts)
    except ValueError:
        return False


@lru_cache(maxsize=1024)
def _formats_of_shape(shape: str) -> list[str]:
    """Trying every format is slow, so it is done once for all texts that differ only in their digits."""
    return [format for format in _FORMATS if reads(format, [shape])]


def formats_of(texts: Sequence[str]) -> list[str | None]:
    """The common formats that read all the texts. None stands for ISO 8601, which rules out the others."""
    if reads(None, texts):
        return [None]
    return [format for format in _formats_of_shape(re.sub(r"\d", "1", texts[0])) if reads(format, texts)]


def spelled(moment: datetime, example: str, format: str | None = None) -> str:
    """The moment, written as `example` is."""
    if format == UNIX and not re.match(r"\d{4}-", example):
        return f"{seconds(moment):f}".rstrip("0").rstrip(".")
    if format and format != UNIX:
        with suppress(ValueError):
            datetime.strptime(example, format)
            return moment.strftime(format)
    if re.fullmatch(r"\d{8}", example):
        return moment.strftime("%Y%m%d")
    if not (shape := re.fullmatch(r"\d{4}-\d\d(?:-\d\d(?:([T ])[\d:.]+(Z|[-+][\d:]+)?)?)?", example)):
        return moment.isoformat()
    whole, zone = moment.replace(tzinfo=None).isoformat(shape[1] or "T", "microseconds"), shape[2] or ""
    return whole.ljust(len(example), "0")[: len(example) - len(zone)] + zone
