"""The input type `pieces`: one or two texts as a pretrained tokenizer's ids, with each word's offset in them."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
from pydantic import field_validator, model_validator

from engine.core import sizes
from engine.core.errors import EngineError
from engine.core.sizes import Size
from engine.core.tensor import Array, Tensor
from engine.nn.word_pieces import Pieces
from engine.ops.leaves import placeholder
from runner.data.columns import Column, Lengths
from runner.data.encoders.base import Encoder, EncodingStats, State, Unpad, check_lengths, stored
from runner.data.encoders.cell_parsing import single_cells
from runner.data.encoders.words import word_lists
from runner.data.formats.base import Records
from runner.data.values import name_of
from runner.errors import RunnerError
from specs.diagnostics import Diagnostic
from specs.pretrained import hub
from specs.pretrained.sequences import Markers, Tokenized, joined
from specs.pretrained.tokenizer import Tokenizer, UntokenizableWord, end_id, load_tokenizer, side_files
from specs.settings.base import SettingError, Word
from specs.settings.data import DataSettings, SentenceData, Window
from specs.settings.inputs import (
    Axes,
    AxisNames,
    InputFacts,
    InputFault,
    InputSettings,
    KnownInput,
    RaggedAxis,
    Shapes,
    Tokenization,
    vocabulary_size,
)

_SYNTHETIC_LETTERS = list("abcdefghijklmnopqrstuvwxyz")
_SLOT = re.compile(r"\{(\w[^{}\n]*)\}")  # in a template, the name of a field

Example = Sequence[Sequence[str]]  # the words of each of its texts; a text that is not split is one word


class PiecesInput(InputSettings):
    type: str = "pieces"
    field: Word | tuple[Word, ...]  # one text, or a pair
    tokenizer: Word  # a name on the hub, or the absolute path of a folder or a tokenizer.json
    split: Literal["space", "none"] = "space"
    eos: bool = False
    max_length: Window | None = None  # in pieces, with the markers
    template: str | None = None  # stands for the first text; `{FIELD}` is that field's value

    dtype = "int32"
    source_keys = ("tokenizer",)
    companions = ("offsets", "lens", "segments")

    @field_validator("field")
    @classmethod
    def _one_or_two(cls, field: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if isinstance(field, tuple) and len(field) not in (1, 2):
            raise ValueError(f"`field` is one text or a pair, but found {len(field)}; a `template` can join several")
        return field[0] if isinstance(field, tuple) and len(field) == 1 else field

    @model_validator(mode="after")
    def _check_template(self) -> Self:
        if self.template is not None and self.has_words:
            raise SettingError("template", "a `template` needs `split: none`")
        if self.template is not None and self.texts[0] not in _SLOT.findall(self.template):
            raise SettingError("template", f"the `template` must hold {{{self.texts[0]}}}, where that text goes")
        return self

    @property
    def texts(self) -> tuple[str, ...]:
        """The field of each of its one or two texts."""
        return (self.field,) if isinstance(self.field, str) else self.field

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.texts, *_SLOT.findall(self.template or "")]))

    @property
    def has_words(self) -> bool:
        return self.split != "none"

    @property
    def is_pair(self) -> bool:
        return len(self.texts) > 1

    @property
    def fed_companions(self) -> tuple[str, ...]:
        return ("offsets", "lens") * self.has_words + ("segments",) * self.is_pair

    @property
    def tokenization(self) -> Tokenization | None:
        if not self.has_words:
            return None
        if self.is_pair or self.max_length:
            return Tokenization(self.texts[0], repr(self.length_key))
        return Tokenization(self.texts[0])  # its words are those that plain tokens would have

    @property
    def text_markers(self) -> tuple[int, int]:
        return 0, 0  # only the tokenizer knows its own, so a metric of text takes the whole input

    @property
    def length_key(self) -> Hashable:
        return self.field, self.tokenizer, self.split, self.eos, self.max_length, self.template

    @property
    def tokenizer_source(self) -> str:
        return self.tokenizer

    def axes(self, name: str, names: AxisNames) -> Axes:
        words = RaggedAxis(names.tokens[name]) if self.has_words else None
        return (RaggedAxis(names.within_type(name, "piece"), words=words),)

    def id_count(self, name: str, facts: InputFacts | None) -> Size | None:
        return vocabulary_size(name, facts)

    def format_faults(self, name: str, data: DataSettings | None) -> Iterator[InputFault]:
        if isinstance(data, SentenceData) and not self.has_words:
            yield "split", f"format `{data.format}` is already split into words", "leave out `split`"

    def with_companions(self, known: KnownInput, values: Tensor, size_of: Callable[[RaggedAxis], Size]) -> Tensor:
        def fed(part: str, size: Size) -> Tensor:
            return placeholder(f"{known.name}.{part}", (sizes.BATCH, size), values.dtype)

        words = [size_of(axis.words) for axis in known.axes if isinstance(axis, RaggedAxis) and axis.words]
        places = [fed(part, size) for size in words for part in ("offsets", "lens")]
        return Pieces(values, *places, segments=fed("segments", values.shape[1]) if self.is_pair else None)

    def check_prediction(self, known: KnownInput, value: Tensor, shapes: Shapes) -> None:
        words = {axis.words.name for axis in known.axes if isinstance(axis, RaggedAxis) and axis.words}
        if value.ndim != 2 + value.is_float or value.dtype.kind == "b" or str(value.shape[1]) in words:
            wanted = "scores [batch, piece, classes] or ids [batch, piece]"
            raise known.bad_prediction(wanted, value, "; if it is none, give the output another name")
        if value.is_float:
            known.check_classes(value)


class PiecesEncoder(Encoder[PiecesInput]):
    libraries = ("tokenizers",)
    tokenizer: Tokenizer
    counts: Array  # [vocab_size]
    end: int | None = None  # the piece that `eos` adds
    side_files: Mapping[str, str] = {}  # the texts of the tokenizer's other files, by name

    @property
    def has_word_axis(self) -> bool:
        return self.settings.has_words

    @property
    def _markers(self) -> Markers:
        own = self.tokenizer.pair_markers if self.settings.is_pair else self.tokenizer.markers
        if self.settings.template is not None and not own.closing:  # Llama's would open an answer like a new text
            own = Markers(own.opening, own.closing)
        return own if self.end is None or self.end in own.closing else replace(own, closing=[*own.closing, self.end])

    def fit_synthetic(self) -> None:
        source, key = self.settings.tokenizer, "tokenizer"
        try:
            self.tokenizer, key = load_tokenizer(source), "eos"
            self.end = end_id(source, self.tokenizer) if self.settings.eos else None
        except EngineError as error:
            raise self.spec.error(("inputs", self.name, key), error.message) from None
        least = len(self._markers) + len(self.settings.texts)
        if (self.settings.max_length or least) < least:
            message = f"`max_length` counts the tokenizer's special tokens too, so it must be at least {least}"
            raise self.spec.error(("inputs", self.name, "max_length"), message)
        self.counts = np.ones(self.tokenizer.size, np.int64)

    def prepare(self, first: Records) -> None:
        self.fit_synthetic()
        self.counts[:] = 0
        with suppress(EngineError):  # only an export has a use for them, so a hub that is out of reach stops nothing
            self.side_files = side_files(self.settings.tokenizer)

    def observe(self, records: Records) -> None:
        np.add.at(self.counts, self._cut(records).ids, 1)

    def external_state(self) -> str:
        self.fit_synthetic()
        return f"{self.end} {self.tokenizer.text}"

    def encoding_state(self) -> State:
        return {"tokenizer": [self.tokenizer.text]} | ({} if self.end is None else {"end": np.array(self.end)})

    def _words(self, records: Records, field: str) -> list[Sequence[str]]:
        missing, cells = self.settings.missing or (), records.fields[field]
        pairs = zip(cells, word_lists(records, field), strict=True)
        return [() if isinstance(cell, str) and cell in missing else words for cell, words in pairs]

    def _texts(self, records: Records, field: str) -> list[str]:
        texts = (cell if isinstance(cell, str) else name_of(cell) or "" for cell in single_cells(records, field))
        return ["" if text in (self.settings.missing or ()) else text for text in texts]

    def _first_text(self, values: Mapping[str, str]) -> str:
        """The first field's text, in the template if there is one."""
        if self.settings.template is None:
            return values[self.field]
        return _SLOT.sub(lambda slot: values.get(slot[1], ""), self.settings.template)

    def _examples(self, records: Records) -> list[Example]:
        settings = self.settings
        if settings.has_words:
            return list(zip(*(self._words(records, field) for field in settings.texts), strict=True))
        columns = [self._texts(records, field) for field in settings.fields]
        rows = (dict(zip(settings.fields, row, strict=True)) for row in zip(*columns, strict=True))
        return [[[self._first_text(row)], *([row[field]] for field in settings.texts[1:])] for row in rows]

    def _tokenized(self, examples: Sequence[Example], markers: Markers, max_length: int | None) -> Tokenized:
        pieces_of = self.tokenizer.word if self.settings.has_words else self.tokenizer.whole
        known = {word: pieces_of(word) for word in dict.fromkeys(chain.from_iterable(chain.from_iterable(examples)))}
        pieces = ([[known[word] for word in text] for text in texts] for texts in examples)
        tail = self.tokenizer.whole(_SLOT.split(self.settings.template)[-1]) if self.settings.template else []
        return joined(pieces, markers, max_length, len(tail))  # a prompt that is cut must still call for its answer

    def _cut(self, records: Records) -> Tokenized:
        examples = self._examples(records)
        try:
            return self._tokenized(examples, self._markers, self.settings.max_length)
        except UntokenizableWord as error:
            places = (
                (row, at) for row, one in enumerate(examples) for at, text in enumerate(one) if error.word in text
            )
            row, at = next(places)
            raise records.error(row, self.settings.texts[at], error.message) from None

    def _column(self, cut: Tokenized) -> Column:
        def companion(part: str) -> Column:
            if part == "segments":
                return Column(cut.segments, pieces)
            return Column(
                getattr(cut, part), [Lengths(self.spec.ragged_axes(self.name)[-1], 0, cut.counts)], padding=-1
            )

        pieces = [Lengths(self.axis.name, 0, cut.lengths)]
        companions = {f"{self.name}.{part}": companion(part) for part in self.settings.fed_companions}
        return Column(cut.ids, pieces, companions=companions)

    def encode(self, records: Records, stats: EncodingStats) -> Column:
        cut = self._cut(records)
        check_lengths(cut.lengths, records, self.field)
        stats.values += int(cut.lens.sum())
        owners = np.repeat(np.arange(len(records)), cut.lengths)
        stats.add_counts("unknown", np.bincount(owners[cut.ids == self.tokenizer.unknown]), records, self.field)
        for field in self.settings.texts:
            texts = self._words(records, field) if self.settings.has_words else self._texts(records, field)
            stats.add_counts(f"empty {field}", np.array([not text for text in texts]), records, field)
        stats.add_counts("cut", cut.lost > 0, records, self.field)
        return self._column(cut)

    def review(self, stats: EncodingStats, split: str, strict: bool) -> Iterator[Diagnostic]:
        if 20 * stats.counts["unknown"] > stats.values:
            message = f"{stats.share('unknown')} pieces of `{self.name}` in {split} are unknown to its tokenizer"
            yield from stats.report("unknown", message, "the tokenizer may be for another language or script")
        for field in self.settings.texts:
            name, count = field if self.settings.is_pair else self.name, stats.counts[f"empty {field}"]
            yield from stats.report(f"empty {field}", f"`{name}` is empty in {count:,} examples of {split}")
        message = f"`max_length` cuts `{self.name}` short in {stats.counts['cut']:,} examples of {split}"
        yield from stats.report("cut", message)

    def prompt_ids(self, prompt: str) -> list[int]:
        """What a model continues: the start of a text; or of a pair, all that comes before the second text."""
        own, text = self._markers, self._first_text({self.field: prompt})
        example = [text.split() if self.settings.has_words else [text]]
        ids: list[int] = self._tokenized([example], Markers(own.opening, own.middle), None).ids.tolist()
        return ids

    def decode(self, values: Array, unpad: Unpad) -> dict[str, list[Any]]:
        """The text of the pieces, without special tokens. That of a pair is written as its second field."""
        ids = values.argmax(-1) if values.ndim > 2 else values
        return {self.settings.texts[-1]: list(map(self._text_of, unpad(ids)))}

    def _text_of(self, ids: Array) -> str:
        text = self.tokenizer.decode(ids.tolist())
        return text.strip() if self.settings.has_words else text

    def texts(self, records: Records) -> list[str]:
        field = self.settings.texts[-1]
        if self.settings.has_words:
            return list(map(" ".join, self._words(records, field)))
        return self._texts(records, field)

    def facts(self) -> InputFacts:
        return InputFacts(
            len(self.counts),
            self.counts,
            labels=self.tokenizer.pieces,
            unknown=self.tokenizer.unknown,
            text_of=self._text_of,
        )

    def state(self) -> State:
        files: State = (
            {"tokenizer_files": list(chain.from_iterable(self.side_files.items()))} if self.side_files else {}
        )
        return {**self.encoding_state(), "counts": self.counts, **files}

    def restore(self, state: State) -> None:
        (text,) = map(str, state["tokenizer"])
        try:
            hub.library("tokenizers")
        except EngineError as error:
            raise RunnerError(error.message) from None
        try:
            self.tokenizer = Tokenizer(text, "the saved tokenizer")
        except EngineError as error:
            raise ValueError(error.message) from None
        self.counts = stored(state, "counts", "i", (self.tokenizer.size,))
        self.end = int(stored(state, "end", "i", ())) if self.settings.eos else None
        files = list(map(str, state.get("tokenizer_files", ())))
        self.side_files = dict(zip(files[::2], files[1::2], strict=True))

    def synthesize(self, count: int, lengths: Mapping[str, Array], generator: np.random.Generator) -> Column:
        def example(length: int) -> Example:
            words = ["".join(generator.choice(_SYNTHETIC_LETTERS, generator.integers(1, 4))) for _ in range(length)]
            texts = [words[: length // 2], words[length // 2 :]] if self.settings.is_pair else [words]
            return texts if self.settings.has_words else [[" ".join(text)] for text in texts]

        examples = list(map(example, lengths[self.spec.ragged_axes(self.name)[-1]].tolist()))
        return self._column(self._tokenized(examples, self._markers, self.settings.max_length))
