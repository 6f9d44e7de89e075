"""Tables of delimited text, as spreadsheets and people save them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from runner.data.formats.base import TABLE_MISSING, LineReader, Request, absent, folded, matching
from runner.data.formats.cells import Row, Splitter, unquoted, written
from runner.data.numerals import Numerals
from runner.data.sources import File, extension
from specs.diagnostics import Diagnostic, SpecError
from specs.schema import CsvData

SAMPLE_LINES = 200  # the header, separator and decimal mark are looked for in these
SAMPLE_BYTES = 2**20
_SEPARATORS = ",;\t|"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: Sequence[str]
    header: Row | None
    first_line: int  # of the data
    sample: Sequence[Row]  # of the data

    @property
    def widest(self) -> int:
        """The number of columns, with those at the end that have no name."""
        return len(self.header.cells if self.header else self.names)


def _values(row: Row) -> list[str]:
    """The cells' text, without the empty ones at the end."""
    values = [unquoted(cell) for cell in row.cells]
    while values and not values[-1]:
        values.pop()
    return values


def _fits(row: Row, width: int) -> bool:
    return len(row.cells) == width or len(_values(row)) <= width <= len(row.cells)


class CsvReader(LineReader):
    missing = TABLE_MISSING

    def __init__(self, file: File, data: CsvData, request: Request) -> None:
        super().__init__(file, data.encoding, request)
        self._data = data
        self._layout = layout = self._find_layout()
        self._splitter = Splitter(file, layout.separator)
        self._columns = [self._column(field) for field in request.fields]
        cells = (value for row in layout.sample for value in _values(row))
        self.numerals = Numerals(data.decimal, "," if layout.separator == ";" else ".", cells)
        self._places: dict[tuple[str, ...], list[int]] = {}

    def _samples(self) -> dict[str, list[Row]]:
        """The first rows that are not empty, as each possible separator splits them."""
        lines, held = [], 0
        for number, line in islice(self.text.lines(), SAMPLE_LINES):
            lines.append((number, line))
            if (held := held + len(line)) > SAMPLE_BYTES and number > 2:
                break
        if not any(line.strip() for _, line in lines):
            raise self.file.error("the file is empty", "", 1, 1)
        self._line_end = "\r\n" if lines[0][1].endswith("\r\n") else "\n"
        separators = "\t" + _SEPARATORS if extension(self.file.name) == ".tsv" else _SEPARATORS
        if declared := re.match(r'"?sep=(.)', lines[0][1], re.IGNORECASE):  # a line that Excel reads
            separators, lines = declared[1], lines[1:]
        samples: dict[str, list[Row]] = {separator: [] for separator in self._data.separator or separators}
        faults = []
        for separator, rows in samples.items():
            try:
                rows.extend(row for row in Splitter(self.file, separator).rows(iter(lines)) if _values(row))
            except SpecError as fault:  # a wrong separator, or the sample's end; a real fault is met again later
                faults.append(fault)
        if not any(samples.values()):
            raise faults[0] if faults else self.file.error("the file has only empty rows", "", 1, 1)
        return samples

    def _find_layout(self) -> Layout:
        samples = self._samples()
        wanted = {folded(field) for field in self.request.fields}

        def merit(choice: tuple[str, int]) -> tuple[int, bool, bool]:
            """The header names the most fields, and has as many cells as the rows below it."""
            rows, index = samples[choice[0]], choice[1]
            names = _values(rows[index])
            below = rows[index + 1 : index + 4]
            found = len(wanted.intersection(folded(name) for name in names if len(name) < 1000))
            return found, all(_fits(row, len(names)) for row in below), len(names) > 1

        # With one column, later rows would do as well as the first, and `max` keeps the first of equals.
        choices = [(separator, index) for separator, rows in samples.items() for index in range(min(len(rows), 50))]
        separator, index = max(sorted(choices, key=lambda choice: choice[1]), key=merit)
        header, rows = samples[separator][index], samples[separator][index + 1 :]
        names = _values(header)
        if self._data.columns:
            # One word that happens to be a field's name makes no header.
            found = set(map(folded, names))
            if not wanted <= found or (len(wanted) == 1 and not found <= set(map(folded, self._data.columns))):
                return self._without_header(self._data.columns, samples)
        if index and len(names) > 1 and sum(map(bool, _values(samples[separator][index - 1]))) == len(names):
            self.warnings.append(self._at(header, 0, "this is read as the header, so the rows above it are skipped"))
        return Layout(separator, names, header, header.line + 1, rows)

    def _without_header(self, columns: Sequence[str], samples: Mapping[str, list[Row]]) -> Layout:
        """A file to predict for may leave out the targets."""
        shorter = [name for name in columns if name not in self.request.spare]

        def merit(choice: tuple[str, Sequence[str]]) -> tuple[int, int]:
            rows = samples[choice[0]]
            return sum(_fits(row, len(choice[1])) for row in rows), len(rows[0].cells) if rows else 0

        separator, names = max(((one, names) for names in (columns, shorter) for one in samples), key=merit)
        rows = samples[separator]
        while len(rows) > 1 and len(rows[0].cells) == 1 and len(names) > 2:
            self.warnings.append(self._at(rows[0], 0, "this line is no row of the table, so it is skipped"))
            rows = rows[1:]
        return Layout(separator, names, None, rows[0].line, rows)

    def _column(self, field: str) -> int:
        layout = self._layout
        found = matching(field, layout.names)
        if len(found) == 1:
            return found[0]
        if found:
            message, hint = f"there are {len(found)} columns called `{field}`", "rename all but one"
        else:
            message, hint = absent(field, layout.names, "column")
        if layout.header is None:
            raise self.file.error(f"in `data.columns`, {message}", hint)
        if not found and not any(matching(other, layout.names) for other in self.request.fields):
            hint += "; " * bool(hint) + "if the file has no header, list its columns in `data.columns`"
        raise SpecError(self._at(layout.header, found[1] if found else 0, message, hint))

    def _at(self, row: Row, index: int, message: str = "", hint: str = "") -> Diagnostic:
        """A diagnostic at one cell, or at the row's end if it has too few."""
        cell = row.cells[index] if index < len(row.cells) else ""
        offset = min(sum(map(len, row.cells[:index])) + index + len(cell) - len(cell.lstrip()), len(row.text))
        before = re.split(r"\r\n?|\n", row.text[:offset])
        text = before[-1] + re.split(r"[\r\n]", row.text[offset:], maxsplit=1)[0]
        found = self.file.diagnostic(message, hint, row.line + len(before) - 1, len(before[-1]) + 1, text)
        return replace(found, width=len(cell.strip()))

    def _examples(self) -> Iterator[tuple[Any, Sequence[Any], int]]:
        layout, columns, width = self._layout, self._columns, len(self._layout.names)
        lines = islice(self.text.lines(), (layout.header.line if layout.header else layout.first_line) - 1, None)
        blank = re.compile(rf'[\s"{re.escape(layout.separator)}]*')
        header, last = layout.header.text if layout.header else None, None
        widest = layout.widest
        for row in self._splitter.rows(lines):
            # The header comes again where files were joined.
            if row.text == header and (width > 1 or row.line < layout.first_line):
                continue
            if blank.fullmatch(row.text) and not _values(row):
                continue
            if len(row.cells) != width and not (width < len(row.cells) and len(_values(row)) <= widest):
                raise self._misfit(row)
            last = row
            yield (row.line, row.text), [unquoted(row.cells[column]) for column in columns], len(row.text)
        if last and _TOTAL.fullmatch(unquoted(last.cells[0])) and not all(map(unquoted, last.cells[:width])):
            self.warnings.append(self._at(last, 0, "the last row looks like a total, but is read as an example"))

    def _misfit(self, row: Row) -> SpecError:
        names, count = self._layout.names, len(row.cells)
        whose = "the header has" if self._layout.header else "`data.columns` names"
        message = f"the row has {count} cell{'s' * (count != 1)}, but {whose} {len(names)}"
        if count < len(names):
            return SpecError(self._at(row, count, message, f"it ends before `{names[count]}`"))
        return SpecError(self._at(row, len(names), message, f"quote any cell that holds {self._layout.separator!r}"))

    def _row(self, original: tuple[int, str]) -> Row:
        number, text = original
        if '"' not in text:
            return Row(number, text, text.split(self._layout.separator))
        return next(self._splitter.rows(enumerate(re.findall(r"[^\r\n]*(?:\r\n?|\n)", text + "\n"), number)))

    def locate(self, original: Any, field: str) -> Diagnostic:
        return self._at(self._row(original), self._column(field))

    def mapping(self, original: Any) -> dict[str, Any]:
        example: dict[str, Any] = {}
        for index, (name, cell) in enumerate(zip(self._layout.names, self._row(original).cells, strict=False), 1):
            example[f"{name}.{index}" if name in example else name] = unquoted(cell)
        return example

    def _filled(self, cells: Sequence[str], values: Mapping[str, Any]) -> str:
        """The file's own cells stay as they were written. New fields go at the end."""
        layout, fields = self._layout, tuple(values)
        if fields not in self._places:
            self._places[fields] = [next(iter(matching(field, layout.names)), -1) for field in fields]
        kept, added = [*cells, *[""] * layout.widest][: layout.widest], []
        for place, value in zip(self._places[fields], values.values(), strict=True):
            cell = written(value, layout.separator, self.numerals.mark)
            if place < 0:
                added.append(cell)
            else:
                kept[place] = cell
        return layout.separator.join(kept + added) + self._line_end

    def heading(self, added: Sequence[str]) -> str:
        if (header := self._layout.header) is None:
            return ""
        return self._filled(header.cells, {name: name for name in added if not matching(name, self._layout.names)})

    def rewritten(self, original: Any, values: Mapping[str, Any]) -> str:
        return self._filled(self._row(original).cells, values)


READER = CsvReader
