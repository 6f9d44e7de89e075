"""What the families that read a tokenizer's ids share: `Encoder` and `Decoder`."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from engine.core import sizes
from engine.core.errors import EngineError, ShapeError
from engine.core.sizes import describe
from engine.core.tensor import Tensor
from engine.models.config import Config
from engine.models.family import Family, Head
from engine.models.modules import Modules
from engine.models.windows import Windows
from engine.ops import index, ragged, reduce, views
from engine.ops.elementwise import minimum, where
from engine.ops.leaves import iota

_MIN_POSITIONS = 3  # a window holds the two special tokens and at least one piece
_CLASSIFIERS: Mapping[str, Head] = {"ForSequenceClassification": "example", "ForTokenClassification": "piece"}


class TextFamily(Family):
    def check_input(self, x: Tensor) -> None:
        if x.ndim != 2 or x.dtype.kind != "i":
            raise ShapeError(f"pretrained needs ids of shape [batch, piece], but got {x.dtype}{describe(x.shape)}")

    def within_positions(self, ids: Tensor) -> Tensor:
        """The ids, of which an example may have at most `max_length`."""
        assert self.max_length is not None
        message = (
            f"a text has more pieces than the model's {self.max_length:,} positions; give its input a `max_length`"
        )
        fits = views.stretched(ragged.coordinates(ids.shape, 1) < self.max_length, ids.shape)
        return index.required(ids, fits, message)


class Encoder(TextFamily):
    """A stack of layers that read a whole sentence."""

    known_heads: ClassVar[Mapping[str, Head]] = {"ForMaskedLM": "masked", "ForPreTraining": "masked", **_CLASSIFIERS}
    old_names = (("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))
    needs_markers = True

    masked_weight: ClassVar[str]  # the name of the matrix that scores masked pieces
    max_length: int
    embedding_width: int
    first_position = 0  # the row of the table of positions that a sentence's first piece has
    token_types = 0  # rows of the table of token types
    eps: float
    dropout: float

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.choice("position_embedding_type", "absolute")
        config.choice("is_decoder", False)
        self.vocab_size = config.integer("vocab_size")
        self.max_length = config.integer("max_position_embeddings", 512) - self.first_position
        if self.max_length < _MIN_POSITIONS:
            raise EngineError(f"{config.what} leaves fewer than {_MIN_POSITIONS} positions for a sentence")

    def run(self, modules: Modules, x: Tensor, segments: Tensor | None, head: bool) -> Tensor | list[Tensor]:
        segments = segments if self.reads_segments else None
        if segments is not None and segments.shape != x.shape:
            raise ShapeError(
                f"the `ids` of a pair need its shape, {describe(segments.shape)}, but got {describe(x.shape)}"
            )
        if head and self.head == "example":  # it reads the first piece alone, which would see only the first window
            found = self.forward(modules, self.embeddings(modules, self.within_positions(x), segments))
        else:
            windows = Windows(x, self.max_length)
            embedded = self.embeddings(modules, windows.cut(x), None if segments is None else windows.cut(segments))
            found = list(map(windows.joined, self.forward(modules, embedded)))
        return self.scores(modules, x, found[-1]) if head else found

    @abstractmethod
    def forward(self, modules: Modules, x: Tensor) -> list[Tensor]:
        """The hidden states, from the `embeddings`."""

    def stored_names(self, name: str) -> Iterable[str]:
        """Some files hold the bias of the masked pieces' scores twice. `transformers` takes the decoder's."""
        is_shared = name.endswith(("predictions.bias", "lm_head.bias"))
        return [*[name.removesuffix("bias") + "decoder.bias"] * is_shared, *super().stored_names(name)]

    @property
    def tied_names(self) -> Mapping[str, str]:
        return {"embeddings.word_embeddings.weight": self.masked_weight} if self.head == "masked" else {}

    def words(self, modules: Modules) -> Tensor:
        return modules.table("embeddings/word_embeddings", self.vocab_size, self.embedding_width)

    def embeddings(self, modules: Modules, ids: Tensor, segments: Tensor | None) -> Tensor:
        x, rows = self.words(modules)[ids], self.first_position + self.max_length
        positions = modules.parameter("embeddings/position_embeddings/weight", rows, x.width)
        if self.token_types:
            types = modules.parameter("embeddings/token_type_embeddings/weight", self.token_types, x.width)
            x = x + (types[0] if segments is None else where(segments[..., None] == 0, types[0], types[1]))
        x = x + index.gather(positions, minimum(iota(sizes.padded(ids.shape[-1])) + self.first_position, rows - 1), 0)
        return modules.dropout(modules.layer_norm("embeddings/LayerNorm", x, self.eps), self.dropout)

    def word_scores(self, modules: Modules, x: Tensor, bias: str) -> Tensor:
        """A score for each piece of the vocabulary, by its embedding."""
        self.config.choice("tie_word_embeddings", True)
        return x @ self.words(modules).T + modules.parameter(bias, self.vocab_size)


class Decoder(TextFamily):
    """A stack of layers in which a piece sees none after it. `decode` derives the cache of keys and values."""

    known_heads: ClassVar[Mapping[str, Head]] = {"ForCausalLM": "next", "LMHeadModel": "next", **_CLASSIFIERS}
    head_modules = ("lm_head", "score", "classifier")
    is_causal = True

    width: int
    table_name: ClassVar[str]
    is_tied: bool  # the embeddings of the vocabulary also give its scores

    @property
    def start_ids(self) -> list[int]:
        """What it reads in place of an empty prompt."""
        return self.config.integers("bos_token_id", [], low=0)

    @property
    def end_ids(self) -> list[int]:
        """The pieces after which it has nothing more to say."""
        return self.config.integers("eos_token_id", [], low=0)

    @property
    def tied_names(self) -> Mapping[str, str]:
        return {f"{self.table_name}.weight": "lm_head.weight"} if self.is_tied and self.head == "next" else {}

    def words(self, modules: Modules) -> Tensor:
        return modules.table(self.table_name, self.vocab_size, self.width)

    @abstractmethod
    def piece_scores(self, modules: Modules, last: Tensor) -> Tensor:
        """The scores of each piece's classes."""

    def scores(self, modules: Modules, x: Tensor, last: Tensor) -> Tensor:
        if self.head == "next":
            return (
                last @ self.words(modules).T
                if self.is_tied
                else modules.linear("lm_head", last, self.vocab_size, False)
            )
        if self.head == "piece":
            return self.piece_scores(modules, last)
        # As in `transformers`, a text is classified at its last piece that is not the padding piece.
        padding = self.config.integer("pad_token_id", -1, low=-1)
        end = reduce.max(where(x == padding, 0, ragged.coordinates(x.shape, 1)), 1, keepdims=True)
        return modules.linear("score", index.gather_or_zero(last, end[..., None], 1, 1)[:, 0], self.classes, False)
