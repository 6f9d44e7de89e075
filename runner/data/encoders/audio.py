"""The input type `audio`: samples from sound files that a field names or holds, or from arrays."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from engine.core.tensor import Array
from runner.data.columns import Column, Lengths
from runner.data.encoders import file_cells, sound_files
from runner.data.encoders.base import Encoder, EncodingStats, State, stored
from runner.data.encoders.cell_parsing import Numbers
from runner.data.encoders.image_files import Unreadable
from runner.data.encoders.sound_files import MAX_RATE, MAX_SAMPLES, MIN_RATE, Sound
from runner.data.formats.base import Records
from specs.diagnostics import Diagnostic
from specs.settings.base import SettingError, Word
from specs.settings.data import DataSettings
from specs.settings.inputs import TIME, Axes, AxisNames, InputFacts, InputSettings, RaggedAxis, Shapes, unknown_shapes

_SYNTHETIC_RATE = 8000


def _count(seconds: float, rate: int) -> int:
    return max(round(seconds * rate), 1)


class AudioInput(InputSettings):
    type: str = "audio"
    field: Word
    rate: Annotated[int, Field(ge=MIN_RATE, le=MAX_RATE)] | None = None  # None: that of the first training example
    seconds: Annotated[float, Field(gt=0, le=3600)] | None = None  # None: each example has its own length

    per_example = True

    @property
    def length_key(self) -> Hashable:
        return self.field, self.rate

    def axes(self, name: str, names: AxisNames) -> Axes:
        if self.seconds:
            return (_count(self.seconds, self.rate),) if self.rate else ()
        return (RaggedAxis(names.within_type(name, "samples" if names.has_words else TIME.name)),)

    def trailing_shapes(self, name: str, data: DataSettings | None, facts: InputFacts | None) -> Shapes:
        if self.rate or not self.seconds:
            return [()]
        return [facts.shape or ()] if facts else unknown_shapes(name, [1])

    def sample_rate(self, facts: InputFacts | None) -> int | None:
        return self.rate or (facts.rate if facts and not facts.is_synthetic else None)

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.seconds and self.rate and _count(self.seconds, self.rate) > MAX_SAMPLES:
            raise SettingError("seconds", f"a sound may have at most {MAX_SAMPLES:,} samples")
        return self


class AudioEncoder(Encoder[AudioInput]):
    libraries = ("soundfile", "soxr")
    reads_files = True
    rate = 0

    def _from_numbers(self, records: Records, row: int, cell: object) -> Sound:
        """Samples at the input's rate, or with their own as Hugging Face's data sets give them."""
        rate = None
        if isinstance(cell, dict) and "array" in cell:
            rate, records, row = cell.get("sampling_rate"), _holding(records, self.field, row, cell["array"]), 0
        samples = Numbers(records, self.field, frozenset()).nested(row, spaced=True)
        if samples.dtype == np.int16:
            samples = samples / 2**15
        if samples.ndim != 1 or not samples.size or not (np.abs(samples) <= 2).all():
            message = f"`{self.field}` needs a sound file, or one list of samples from -1 to 1"
            raise records.error(row, self.field, message, "type `float` takes any numbers")
        if rate is not None and not (isinstance(rate, int) and MIN_RATE <= rate <= MAX_RATE):
            raise records.error(
                row, self.field, f"`sampling_rate` must be a whole number from {MIN_RATE} to {MAX_RATE:,}"
            )
        return Sound(samples.astype(np.float32), rate)

    def _sound(self, records: Records, row: int) -> Sound:
        """At the input's rate, once that is known."""
        whole = records.fields[self.field][row]
        cell = whole if isinstance(whole, dict) and "array" in whole else file_cells.cell_of(records, self.field, row)
        if file_cells.is_blank(cell, self.missing(records)):
            raise records.error(row, self.field, f"`{self.field}` needs a sound, but has no value")
        try:
            if file_cells.is_file(cell):
                sound = sound_files.read(file_cells.file_of(self, records, cell))
            else:
                sound = self._from_numbers(records, row, cell)
            return Sound(sound_files.resampled(sound, self.rate), self.rate) if self.rate else sound
        except Unreadable as error:
            raise file_cells.unreadable(records, self.field, row, "sound", error) from None

    def prepare(self, first: Records) -> None:
        self.rate = self.settings.rate or self._sound(first, 0).rate or 0
        if not self.rate:
            raise self.spec.error(
                ("inputs", self.name), f"bare samples do not tell their rate, so `{self.name}` needs `rate`"
            )
        if self._length and self._length > MAX_SAMPLES:
            raise self.spec.error(("inputs", self.name, "seconds"), f"a sound may have at most {MAX_SAMPLES:,} samples")

    @property
    def _length(self) -> int | None:
        return _count(self.settings.seconds, self.rate) if self.settings.seconds else None

    def encode(self, records: Records, stats: EncodingStats) -> Column:
        sounds, lengths = [], np.zeros(len(records), np.int32)
        for row in range(len(records)):
            samples = self._sound(records, row).samples
            sounds.append(samples[: self._length].astype(self.dtype))
            lengths[row] = len(samples)
        stats.values += len(records)
        if not (length := self._length):
            return Column(np.concatenate(sounds), [Lengths(self.axis.name, 0, lengths)])
        stats.add_counts("cut", lengths > length, records, self.field)
        return Column(np.stack([np.pad(samples, (0, length - len(samples))) for samples in sounds]))

    def review(self, stats: EncodingStats, split: str, strict: bool) -> Iterator[Diagnostic]:
        message = f"{stats.share('cut')} sounds of {split} are longer than `seconds`, and lose their end"
        return stats.report("cut", message, "without `seconds`, each keeps its own length")

    def facts(self) -> InputFacts:
        return InputFacts(shape=(self._length,) if self._length else None, rate=self.rate)

    def state(self) -> State:
        return {"rate": np.array(self.rate)}

    def restore(self, state: State) -> None:
        self.rate = self.settings.rate or int(stored(state, "rate", "i", ()))
        if not MIN_RATE <= self.rate <= MAX_RATE or (self._length or 0) > MAX_SAMPLES:
            raise ValueError(f"`rate` is {self.rate}")

    def fit_synthetic(self) -> None:
        self.rate = self.settings.rate or _SYNTHETIC_RATE

    def synthesize(self, count: int, lengths: Mapping[str, Array], generator: np.random.Generator) -> Column:
        """Noise. Each step of a ragged length is a fiftieth of a second, so that a spectrogram has several frames."""
        if self._length:
            return Column(generator.uniform(-1, 1, (count, self._length)).astype(self.dtype))
        own = lengths[self.axis.name] * np.int32(self.rate // 50)
        return Column(generator.uniform(-1, 1, own.sum()).astype(self.dtype), [Lengths(self.axis.name, 0, own)])


def _holding(records: Records, field: str, row: int, cell: object) -> Records:
    """One example, with another value in a field."""
    return Records(records.reader, {field: [cell]}, records.originals[row : row + 1])
