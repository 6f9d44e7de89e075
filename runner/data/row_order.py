"""The order of a series' rows: the keys that `data.order_by` sorts by, and a warning for rows that need sorting."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from engine.core.tensor import Array
from runner.data import dates
from runner.data.encoders.cell_parsing import name_of, single_cells
from runner.data.formats.base import TABLE_MISSING, Records, folded, shortened
from runner.data.formats.matching import Matcher
from specs.diagnostics import Diagnostic, SpecError
from specs.settings.data import TableData

Key: TypeAlias = tuple[float, float]  # a float64 and what it leaves over, so that 64-bit integers stay exact

_SAMPLE_ROWS = 300
_TIME_NAMES = ("year", "month", "week", "day", "date", "time", "timestamp", "period")


def _moment(text: str, format: str | None = None) -> tuple[str, Key]:
    """The kind and key of a date or time, by default in ISO 8601. Keys of different kinds cannot be compared."""
    if not format and re.match(r"\d\d:", text):
        kind, moment = "a time of day", datetime.combine(datetime.min, time.fromisoformat(text))
    elif format or not text.isdecimal():
        kind, moment = "a date", dates.parse(text, format)
    else:
        raise ValueError(text)
    elapsed = moment - dates.EPOCH.replace(tzinfo=moment.tzinfo and UTC)
    finer = re.search(r":\d\d[.,]\d{6}(\d+)", text)  # than Python's microseconds
    key = elapsed // timedelta(seconds=1), elapsed.microseconds + (float(f"0.{finer[1]}") if finer else 0)
    return f"{kind} with a time zone" if moment.tzinfo else kind, key


def _number(text: str) -> Key:
    if not math.isfinite(value := float(text)) or "_" in text:
        raise ValueError(text)
    return value, int(text) - int(value) if text.lstrip("+-").isdecimal() else 0


class OrderKeys:
    """Reads the field `order_by` in one pass over the rows. `format` is that of a `date` input on the same field."""

    def __init__(self, field: str, missing: Sequence[str] | None, format: str | None) -> None:
        self._field, self._missing, self._format = field, missing, format
        self._kind = ""  # of the first key

    def _key(self, records: Records, row: int, text: str | None) -> Key:
        field, missing = self._field, records.reader.missing if self._missing is None else self._missing
        if not text or text in missing:
            raise records.error(row, field, f"`{field}` tells the row's place in its series, but has no value")
        try:
            try:
                kind, key = _moment(text, self._format)
            except ValueError:
                kind, key = "a number", _number(records.reader.number(field, text, None))
        except ValueError:
            message = f"`order_by` needs a number or an ISO 8601 date or time, but `{field}` is `{shortened(text)}`"
            hint = "write it like 2024-01-31, 2024-01-31T14:30 or 12.5, or read it as a `date` input with a `format`"
            raise records.error(row, field, message, hint) from None
        self._kind = self._kind or kind
        if kind != self._kind:
            raise records.error(row, field, f"`{field}` is {kind} here, but {self._kind} in the first row")
        return key

    def __call__(self, records: Records) -> Array:
        """float64 [rows, 2]"""
        texts = list(map(name_of, single_cells(records, self._field)))
        records.reader.numerals.infer_mark(self._field, filter(None, texts))
        return np.array([self._key(records, row, text) for row, text in enumerate(texts)], np.float64)


def _spelled_date(spelling: str, text: str) -> datetime:
    return datetime.strptime(text.partition(" ")[0], spelling)


def _texts(rows: Iterable[dict[str, Any]], name: str) -> list[str]:
    texts = (name_of(row.get(name)) for row in rows if not isinstance(row.get(name), list | dict | np.ndarray))
    return [text for text in texts if text and text not in TABLE_MISSING]


def _trends(name: str, series: Iterable[Sequence[str]]) -> Iterator[tuple[int, int]]:
    """For each way to read a column as times, how often it rises and how often it falls from one row to the next."""
    readers: list[Callable[[str], Any]] = [lambda text: _moment(text)[1]]
    readers += [partial(_spelled_date, spelling) for spelling in dates.USUAL_DAYS]
    for read in [*readers, _number] if folded(name) in _TIME_NAMES else readers:
        with suppress(ValueError):
            steps = [pair for texts in series for pair in pairwise(map(read, texts))]
            yield sum(a < b for a, b in steps), sum(a > b for a, b in steps)


def review_order(data: TableData, chunks: Iterable[Records]) -> list[Diagnostic]:
    """Warns if the first rows run back in time by one column, and forward by none. All columns must be readable."""
    if not data.window or data.order_by:
        return []
    try:
        records = next(iter(chunks))
        rows = [records.reader.mapping(original) for original in records.originals[:_SAMPLE_ROWS]]
    except SpecError:  # which is reported when the data is read, if it matters
        return []
    groups: dict[tuple[str | None, ...], list[dict[str, Any]]] = {}
    for at, row in enumerate(rows):
        groups.setdefault(tuple(name_of(records.fields[field][at]) for field in data.group or ()), []).append(row)
    read = Matcher(records.reader.request).keys(rows[0]).values()
    trends = [
        (name, rises, falls)
        for name in rows[0]
        if name not in read or folded(name) != "time"  # which may well be a measurement
        for rises, falls in _trends(name, [_texts(one, name) for one in groups.values()])
    ]
    backwards = [name for name, rises, falls in trends if falls > max(4 * rises, 1)]
    if not backwards or any(rises > falls for name, rises, falls in trends):
        return []
    message = f"`{shortened(backwards[0])}` runs from newest to oldest, but windows are cut in the order of the rows"
    hint = f"to sort them, set `data.order_by` to `{shortened(backwards[0])}`; it takes numbers and ISO 8601 dates"
    return [records.diagnostic(0, backwards[0], message, hint)]
