"""From a model's files to what the engine's `pretrained` needs: its sizes, and an initialiser for each weight."""

import json
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from engine.core.errors import EngineError
from engine.core.parameters import Draw
from engine.core.scope import current_place
from engine.core.tensor import Array
from engine.models.config import Config
from engine.models.family import Checkpoint, Family, architecture_of
from specs import array_files
from specs.array_files import Stored
from specs.pretrained import hub
from specs.pretrained.tokenizer import find_tokenizer, load_tokenizer


def _architecture(text: str, what: str) -> Family:
    return architecture_of(Config(hub.parse_object(text, what), what))


def _weight_files(source: str) -> list[Path]:
    if whole := hub.find(source, "model.safetensors", "model.safetensors.index.json"):
        return [whole]
    if not (listing := hub.find(source, "model.safetensors.index.json")):
        raise EngineError(
            f"{source} has no model.safetensors. Weights in pickle files are never read; "
            "`save_pretrained` in `transformers` converts them"
        )
    places = hub.parse_object(hub.read_text(listing), listing).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(x, str) and x == Path(x).name for x in places.values()):
        raise EngineError(f"{listing} needs a `weight_map` from weights to the names of files beside it")
    found = {name: hub.find(source, name) for name in sorted(set(places.values()))}
    if absent := [name for name, path in found.items() if path is None]:
        raise EngineError(f"{source} has no {absent[0]}, which {listing.name} names")
    return list(filter(None, found.values()))


def stored_weights(source: str) -> dict[str, Stored]:
    """The arrays of a model's checkpoint by name, none of them read yet."""
    stored: dict[str, Stored] = {}
    for path in _weight_files(source):
        try:
            stored |= array_files.safetensors(path)
        except Exception as error:  # a damaged header fails in many ways
            raise EngineError(f"cannot read {path}: {error}") from None
    return stored


class _Weights:
    """Nothing is fetched until a parameter is first used, which `check` and a model with saved weights never do."""

    def __init__(self, source: str, architecture: Family, tied_names: Mapping[str, str]) -> None:
        self.source, self.architecture, self._tied_names = source, architecture, tied_names

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return stored_weights(self.source)

    def read(self, path: str, draw: Draw) -> Array:
        name = path.replace("/", ".")
        keys, tied = self.architecture.stored_names(name), self._stored.get(self._tied_names.get(name, ""))
        stored = next((self._stored[key] for key in keys if key in self._stored), tied)
        try:
            if stored is None:
                raise ValueError("its weights hold none of that name")
            if stored.shape != draw.shape:
                raise ValueError(f"it has shape {list(stored.shape)}, but config.json calls for {list(draw.shape)}")
            values = stored.read()
            if values.dtype.kind != "f":
                raise ValueError(f"it holds {values.dtype}, as a quantised model does")
            if not np.isfinite(values).all():
                raise ValueError("it holds NaN or infinity")
            if tied is not None and not np.array_equal(tied.read(), values):
                raise ValueError(f"`tie_word_embeddings` makes it one with {self._tied_names[name]}, but they differ")
        except (ValueError, OSError, KeyError, TypeError) as error:
            raise EngineError(f"cannot read {name} of {self.source}: {error}") from None
        return values


def _check_tokenizer(name: str, tokenizer: str, source: str, architecture: Family) -> None:
    used = load_tokenizer(tokenizer)
    problem = f"the tokenizer of `{name}`, {tokenizer}, does not fit the model {source}"
    if used.size > architecture.vocab_size:
        raise EngineError(f"{problem}: it has {used.size:,} pieces, and the model {architecture.vocab_size:,}")
    if architecture.needs_markers and not len(used.markers.opening) == len(used.markers.closing) == 1:
        raise EngineError(f"{problem}: it must put one marker before a sentence and one after it")
    own = used if source == tokenizer else find_tokenizer(source, "config.json") or used
    if own.vocabulary != used.vocabulary:
        pairs = own.vocabulary.items() ^ used.vocabulary.items()
        number, piece = min((number, piece) for piece, number in pairs)
        raise EngineError(f"{problem}: only one of it and the model's own has {piece!r} as piece {number}")


def load_architecture(source: str) -> Family:
    """The architecture of a folder or a hub name, as `hub.resolved` gives them."""
    if (config := hub.find_config(source, "config.json")) is None:
        raise EngineError(f"{source} has no config.json")
    return architecture_of(config)


def _with_end_ids(text: str, source: str) -> str:
    """The text of a `config.json`, with the end tokens of `generation_config.json`, where `transformers` takes them."""
    own, generation = json.loads(text), hub.find_config(source, "generation_config.json", "config.json")
    ends = generation.integers("eos_token_id", [], low=0) if generation else []
    return json.dumps(own | {"eos_token_id": ends}, indent=2) if ends and ends != [own.get("eos_token_id")] else text


def checkpoint(model: str, name: str, tokenizer: str | None, head: bool, configurations: dict[str, str]) -> Checkpoint:
    """The model that a call of `pretrained` names, in the current place, for the input `name` and its tokenizer.

    No file is needed if `configurations` has the place, as a saved model's do. Otherwise it is added to them.
    """
    source = hub.resolved(model)
    what, place = f"config.json of {source}", current_place().path
    if place not in configurations:
        if (path := hub.find(source, "config.json")) is None:
            raise EngineError(f"{source} has no config.json")
        architecture = _architecture(text := hub.read_text(path), what)
        if tokenizer and architecture.input_type == "pieces":
            _check_tokenizer(name, tokenizer, source, architecture)
        configurations[place] = _with_end_ids(text, source) if architecture.head == "next" else text
    architecture = _architecture(configurations[place], what)
    weights = _Weights(source, architecture, architecture.tied_names if head else {})
    return Checkpoint(architecture, lambda path: partial(weights.read, path))
