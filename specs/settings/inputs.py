"""What the language needs to know of an input: the base classes of input types, their axes and their registry."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, NewType, Self, TypeAlias

from pydantic import Field, WrapValidator

from engine.core import sizes
from engine.core.errors import EngineError, ShapeError
from engine.core.sizes import Size, describe, describe_size
from engine.core.tensor import Array, Tensor
from specs.diagnostics import Span
from specs.settings.base import Count, Section, Word
from specs.settings.data import DataSettings, SentenceData, grouped_rows

AxisName = NewType("AxisName", str)  # in a `shape`, a name that is no var: a ragged axis


def _as_given(size: Any, validate: Callable[[Any], Any]) -> Any:
    """Validation would drop the name that a size has from its var, which messages show."""
    validate(size)
    return size


AS_GIVEN = WrapValidator(_as_given)
Dimensions: TypeAlias = tuple[Annotated[Count | AxisName, AS_GIVEN], ...]


class Tally(NamedTuple):
    """How many training examples an input has, and how many of them hold a gap, or a negative value of the file's."""

    examples: int
    missing: int
    negative: int


@dataclass(frozen=True)
class InputFacts:
    """What the training split says about one input."""

    vocab_size: int | None = None  # with the unknown row; for `int`, the declared size or the largest id plus 1
    counts: Array | None = None  # [vocab_size]: how often each id occurs
    shape: tuple[int, ...] | None = None  # of one stored example; read only where the input declares no `shape`
    mean: float = 0.0  # `number`: the file's value is mean + scale × the tensor's
    scale: float = 1.0
    labels: tuple[str, ...] | None = None  # the text of each id
    tally: Tally | None = None  # `float` and `int`; older model files have none
    rate: int | None = None  # `audio`: samples a second
    unknown: int | None = None  # the id of a pretrained tokenizer's unknown piece
    is_synthetic: bool = False  # they are made up, for a run with no data
    text_of: Callable[[Array], str] | None = None  # one example's ids as text, as `predict` writes them


@dataclass(frozen=True)
class RaggedAxis:
    """An axis whose int32 lengths, one for each example, are fed as `NAME.lengths`. Inputs may share one."""

    name: str
    extent: int | None = None  # what arrays are padded to; None: the longest in the batch, and at least 1
    nested: bool = False  # it has a length for each step of the axis before it, too
    words: "RaggedAxis | None" = None  # for an axis of pieces, that of their words


TIME = RaggedAxis("time")

Axes: TypeAlias = tuple[int | RaggedAxis, ...]
Shapes: TypeAlias = Sequence[Sequence[Size]]
InputFault: TypeAlias = tuple[str, str, str]  # the input's key that is at fault, a message and a hint


class Tokenization(NamedTuple):
    """How a field is split into tokens. Inputs for which it is equal have equal lengths."""

    field: str
    split: str = "space"
    max_length: int | None = None
    markers: int = 0  # how many special tokens are added
    subwords: int | None = None  # the size of a learned vocabulary of pieces


INPUT_TYPES: dict[str, type["InputSettings"]] = {}  # `import runner.data` fills it, so that must precede loading a spec


class InputSettings(Section):
    """The settings of an input. Each type subclasses it beside its encoder, and gives `type` its name as a default."""

    type: str
    missing: tuple[str, ...] | None = None  # None: as `data` says

    dtype: ClassVar[str] = "float"  # of the feed; "float" is the spec's own
    per_word: ClassVar[bool] = False  # it has one value for each word of a sentence, along `time`
    per_example: ClassVar[bool] = False  # it has one value for an example, so no format of sentences can feed it
    reads_running_text: ClassVar[bool] = False  # format `text` can feed it
    has_units: ClassVar[bool] = False  # `InputFacts.scale` converts an error against it to the file's units
    field_keys: ClassVar[tuple[str, ...]] = ("field",)  # the settings that name fields of the data
    source_keys: ClassVar[tuple[str, ...]] = ()  # the settings that name a model on the hub, or a folder
    companions: ClassVar[tuple[str, ...]] = ()  # attributes of its tensor that are fed too, as `NAME.attribute`

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that the input reads. A loaded spec has filled in the default, the input's own name."""
        values = (getattr(self, key) for key in self.field_keys)
        return tuple(field for value in values for field in ([value] if isinstance(value, str) else value))

    @property
    def hub_keys(self) -> tuple[str, ...]:
        """The settings that may have been looked up, so that the resolved spec must have their values."""
        return self.source_keys

    @property
    def fed_companions(self) -> tuple[str, ...]:
        """The `companions` that these settings have a feed for."""
        return self.companions

    def completed(self) -> Self:
        """The settings, with any that the model named by the first of `source_keys` decides."""
        return self

    @property
    def dimensions(self) -> Dimensions | None:
        """The declared shape of one example, or None if it is that of the stored arrays."""
        return ()

    @property
    def tokenization(self) -> Tokenization | None:
        """How it splits its field into tokens, if it does."""
        return None

    @property
    def text_markers(self) -> tuple[int, int] | None:
        """If its ids can be joined into text: how many ids before that text, and after it, are no part of it."""
        return None

    @property
    def length_key(self) -> Hashable:
        """Inputs of one type share a ragged axis if this is equal."""
        return self.tokenization

    @property
    def tokenizer_source(self) -> str | None:
        """The pretrained tokenizer that gives its ids, if one does."""
        return None

    @property
    def has_gaps(self) -> bool:
        """Whether a negative value stands for a missing one."""
        return False

    @property
    def is_standardized(self) -> bool:
        return False

    def axes(self, name: str, names: "AxisNames") -> Axes | None:
        """Its axes after the batch's, or None if they are those of the stored arrays."""
        if self.per_word:
            return (TIME,)
        if self.dimensions is None:
            return None
        return tuple(RaggedAxis(size) if isinstance(size, str) else size for size in self.dimensions)

    def trailing_shapes(self, name: str, data: DataSettings | None, facts: InputFacts | None) -> Shapes:
        """The axes after `axes`, which only the data can tell. With no `facts` they are guesses, likeliest first."""
        return [()]

    def id_count(self, name: str, facts: InputFacts | None) -> Size | None:
        """The size of its vocabulary, if it has one."""
        return None

    def sample_rate(self, facts: InputFacts | None) -> int | None:
        """Its samples a second, if it is a sound and they are known."""
        return None

    def format_faults(self, name: str, data: DataSettings | None) -> Iterator[InputFault]:
        """The settings that do not suit the data's format."""
        return iter(())

    def with_companions(self, known: "KnownInput", values: Tensor, size_of: Callable[[RaggedAxis], Size]) -> Tensor:
        """Its placeholder, with each of `companions` as an attribute."""
        return values

    def check_prediction(self, known: "KnownInput", value: Tensor, shapes: Shapes) -> None:
        """Refuse an output that cannot be written as this input. `shapes` are those it may predict, its own first."""

    def compared(self, known: "KnownInput", metric: str, pair: Sequence[Tensor], is_whole: bool) -> Sequence[Tensor]:
        """What a metric that tests ids for equality should compare, given a prediction and a target from this input."""
        return pair


@dataclass(frozen=True)
class KnownInput:
    """An input with its settings, its axes and, once the data is read, its facts."""

    name: str
    span: Span
    settings: InputSettings
    axes: Sequence[Size | RaggedAxis]
    facts: InputFacts | None

    @property
    def vocab_size(self) -> Size | None:
        return self.settings.id_count(self.name, self.facts)

    def check_fits(self, subject: str, size: Size, unit: str, exact: bool) -> None:
        """Check that an axis has a place for each of the input's ids, and with `exact` no more."""
        needed = self.vocab_size
        if needed is None or size == needed or not sizes.is_fixed(size):
            return
        claim = f"{describe_size(size)} {'equals' if exact else 'is at least'} {describe_size(needed)}"
        spare = size - needed
        fits = spare >= 0 and not exact if isinstance(spare, int) else sizes.assume(claim, size, needed)
        if not fits:
            raise ShapeError(f"{subject} {describe_size(size)} {unit}, but `{self.name}` needs {describe_size(needed)}")

    def check_classes(self, scores: Tensor, axis: int = -1) -> None:
        exact = isinstance(self.settings, VocabularyInput)  # plain integers need not use every class
        self.check_fits(f"the scores {describe(scores.shape)} have", scores.shape[axis], "classes", exact)

    def check_two_classes(self) -> None:
        if self.settings.dtype != "float":
            self.check_fits("one score tells apart only", 2, "classes", exact=False)

    def bad_prediction(self, wanted: str, value: Tensor, remedy: str = "") -> EngineError:
        found = f"{value.dtype}{describe(value.shape)}"
        return EngineError(f"a prediction of `{self.name}` needs {wanted}, but found {found}{remedy}")


class AxisNames:
    """Names the ragged axes of a spec's inputs, so that inputs with equal lengths share one."""

    def __init__(self, data: DataSettings | None, inputs: Mapping[str, InputSettings]) -> None:
        self.data, self._inputs = data, inputs
        self._by_type: dict[tuple[str, str], dict[str, str]] = {}

    @staticmethod
    def _named(length_keys: Mapping[str, Hashable], axis: str, is_taken: bool = False) -> dict[str, str]:
        """Each input's axis: `axis` itself if it is free and all have the same lengths, and otherwise `NAME.axis`."""
        first = {key: name for name, key in reversed(list(length_keys.items()))}
        is_one = len(first) == 1 and not is_taken
        return {name: axis if is_one else f"{first[key]}.{axis}" for name, key in length_keys.items()}

    def within_type(self, name: str, axis: str) -> str:
        """The name of an axis, such as `char`, that only inputs of the same type share."""
        if (key := (self._inputs[name].type, axis)) not in self._by_type:
            peers = {other: one.length_key for other, one in self._inputs.items() if one.type == key[0]}
            self._by_type[key] = self._named(peers, axis)
        return self._by_type[key][name]

    @property
    def has_words(self) -> bool:
        """Whether any input has tokens or words, which take the name `time` first."""
        return bool(self.tokens) or any(one.per_word for one in self._inputs.values())

    @cached_property
    def tokens(self) -> dict[str, str]:
        """The axis of each input's tokens. Tokens that are a sentence's words lie along `time`, as its tags do."""
        # An axis is named after an input that holds the tokens themselves, in preference to one that splits them up.
        ordered = sorted(self._inputs.items(), key=lambda item: item[1].length_key != item[1].tokenization)
        tokens = {name: one.tokenization for name, one in ordered if one.tokenization}
        if not isinstance(self.data, DataSettings):  # it has a fault, so which tokens run together is unknown
            return dict.fromkeys(tokens, TIME.name)
        per_word, in_sentences = [x for x in self._inputs.values() if x.per_word], isinstance(self.data, SentenceData)
        if not per_word and not in_sentences:
            return self._named(tokens, TIME.name)
        plain = {name: one.field for name, one in tokens.items() if one == Tokenization(one.field)}
        fields = {*list(plain.values())[:1], *(field for one in per_word for field in one.fields)}
        words = {name: TIME.name for name, field in plain.items() if field in fields or in_sentences}
        others = {name: one for name, one in tokens.items() if name not in words}
        return words | self._named(others, TIME.name, is_taken=bool(per_word or words))


def input_axes(data: DataSettings | None, inputs: Mapping[str, InputSettings]) -> dict[str, Axes | None]:
    """The axes of each input after the batch's, or None where they are those of the stored arrays.

    In runs of rows every input gains a first axis; where stored arrays give the others, it is the only one listed.
    """
    names = AxisNames(data, inputs)
    found = {name: one.axes(name, names) for name, one in inputs.items()}
    if not (runs := grouped_rows(data)):
        return found
    # Nested lengths must follow an axis that no other of its size can be taken for.
    has_nested = any(own and isinstance(own[0], RaggedAxis) and own[0].nested for own in found.values())
    steps = runs.window if runs.window and not has_nested else RaggedAxis(TIME.name, runs.window)
    return {name: (steps, *(own or ())) for name, own in found.items()}


def vocabulary_size(owner: str, facts: InputFacts | None) -> Size | None:
    """The size of an input's vocabulary, which is a symbol until the data is read."""
    if facts is None:
        return sizes.symbol(f"{owner}.vocab_size", deferred=True)
    return None if facts.vocab_size is None else sizes.Named(facts.vocab_size, f"{owner}.vocab_size")


def unknown_shapes(name: str, ranks: Sequence[int]) -> Shapes:
    """A shape of each rank, whose sizes are symbols until the data is read."""
    return [[sizes.symbol(f"{name}.shape[{axis + 1}]", deferred=True) for axis in range(rank)] for rank in ranks]


class VocabularyInput(InputSettings):
    field: Word
    vocab: str | None = None  # the input whose vocabulary this one shares; that one has no `vocab` of its own

    dtype = "int32"
    has_unknown_row: ClassVar[bool] = True
    vocabulary_kind: ClassVar[str] = ""  # what its vocabulary holds, if not text; only the same kind can share it

    @property
    def has_gaps(self) -> bool:
        return self.dtype != "float" and not self.has_unknown_row

    def id_count(self, name: str, facts: InputFacts | None) -> Size | None:
        return vocabulary_size(self.vocab or name, facts)

    def check_prediction(self, known: KnownInput, value: Tensor, shapes: Shapes) -> None:
        ranks = {len(shape) + value.is_float for shape in shapes}
        if value.ndim not in ranks:
            wanted = " or ".join(f"scores {ids[:-1]}, classes] or ids {ids}" for ids in map(describe, shapes))
            lacks_an_axis = value.is_float and value.ndim + 1 in ranks
            remedy = "; a single score for two classes is a column, as x[..., None]" if lacks_an_axis else ""
            raise known.bad_prediction(wanted, value, remedy)
        if value.is_float and value.width == 1:
            known.check_two_classes()
        elif value.is_float:
            known.check_classes(value)


class ClassesInput(VocabularyInput):
    """A target whose values are classes."""

    map: dict[str, str] = Field(default_factory=dict)  # a label as the file has it -> the class
    classes: Annotated[tuple[Word, ...], Field(min_length=1)] | None = None  # in order; a loaded spec has the list

    has_unknown_row = False

    @property
    def hub_keys(self) -> tuple[str, ...]:
        return ("classes",) if self.classes else ()

    def id_count(self, name: str, facts: InputFacts | None) -> Size | None:
        return super().id_count(name, InputFacts(len(self.classes)) if self.classes else facts)
