"""What a family of pretrained models declares."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from engine.core.errors import EngineError
from engine.core.tensor import Tensor
from engine.models.config import Config
from engine.models.modules import Modules, Weights

# What a head scores: the next or a masked piece, or the classes of a whole example or of each piece.
Head: TypeAlias = Literal["next", "masked", "example", "piece"]

FAMILIES: dict[str, type["Family"]] = {}  # by `model_type`


class Family(ABC):
    """The architecture of one model. A subclass in any file of this folder registers itself for its `model_types`.

    Its constructor reads the sizes, with the defaults of `transformers`, and refuses what `forward` cannot run.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    input_type: ClassVar[str] = "pieces"  # the type of the spec's input that it reads
    known_heads: ClassVar[Mapping[str, Head]] = {}  # by the end of the class name that `architectures` has
    head_modules: ClassVar[tuple[str, ...]] = ("classifier",)  # those that a checkpoint keeps outside `prefix`
    old_names: ClassVar[tuple[tuple[str, str], ...]] = ()  # part of a weight's name, and that part in older checkpoints
    needs_markers: ClassVar[bool] = False  # its tokenizer must put one special token at each end of a sentence
    is_causal: ClassVar[bool] = False  # a position sees none after it
    prefix: str = ""  # under which a model that was saved with a head keeps its other weights
    vocab_size: int  # of a family that reads a tokenizer's ids
    reads_segments = False  # the second text of a pair has token type 1
    max_length: int | None = None  # the most pieces that it can read at once

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("model_types", ()), cls))

    def __init__(self, config: Config) -> None:
        config.choice("is_causal", self.is_causal)
        self.config = config

    @abstractmethod
    def check_input(self, x: Tensor) -> None:
        """Refuse a tensor that it cannot read."""

    @abstractmethod
    def forward(self, modules: Modules, x: Tensor) -> list[Tensor]:
        """The hidden states: the embeddings or the stem's output, then that of each layer or stage."""

    @abstractmethod
    def scores(self, modules: Modules, x: Tensor, last: Tensor) -> Tensor:
        """The output of its `head`, from the input and the last hidden state."""

    def run(self, modules: Modules, x: Tensor, segments: Tensor | None, head: bool) -> Tensor | list[Tensor]:
        """What `pretrained` gives. `segments` says to which text of a pair each piece belongs."""
        found = self.forward(modules, x)
        return self.scores(modules, x, found[-1]) if head else found

    @property
    def head(self) -> Head | None:
        """The kind of head that the checkpoint was saved with, if this family runs it."""
        return next((kind for end, kind in self.known_heads.items() if self.saved_class.endswith(end)), None)

    @property
    def saved_class(self) -> str:
        names = self.config.values.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def classes(self) -> int:
        """How many scores a classifying head has."""
        return len(self.config.section("id2label").values) or self.config.integer("num_labels", 2)

    @property
    def tied_names(self) -> Mapping[str, str]:
        """For a table that also gives its head's scores, the name that the head's own matrix would have."""
        return {}

    def saved_name(self, name: str) -> str:
        """The name under which a model with a head saves a weight."""
        return name if name.partition(".")[0] in self.head_modules else self.prefix + name

    def stored_names(self, name: str) -> Iterable[str]:
        """The names that a weight may have in a checkpoint, in order of preference."""
        spellings = [name, *(name.replace(new, old) for new, old in self.old_names)]
        return (prefix + spelling for prefix in ("", self.prefix) for spelling in spellings)


def architecture_of(config: Config) -> Family:
    """The architecture that a `config.json` describes. timm's have `architecture` in place of `model_type`."""
    key = "architecture" if config.has("architecture") and not config.has("model_type") else "model_type"
    if not isinstance(name := config.values.get(key), str) or name not in FAMILIES:
        found = f"`{key}` {name}" if name else "no `model_type`"
        raise EngineError(f"{config.what} has {found}, but pretrained runs only {', '.join(sorted(FAMILIES))}")
    if config.values.get("auto_map"):
        raise EngineError(f"{config.what} asks for code of its own in `auto_map`, and a model's code is never run")
    config.refuse("quantization_config")
    config.refuse("pruned_heads")
    return FAMILIES[name](config)


@dataclass(frozen=True)
class Checkpoint:
    """A trained model. Where a layer takes one, a spec gives a name on the Hugging Face Hub or a folder."""

    architecture: Family
    weights: Weights
