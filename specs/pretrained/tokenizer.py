"""Splitting words or whole texts into the subword tokens (word pieces) of a pretrained tokenizer."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from engine.core.errors import EngineError
from engine.models.config import Config
from specs.pretrained import hub
from specs.pretrained.sequences import Markers, Tokenized, joined

SIDE_FILES = ("tokenizer_config.json", "chat_template.jinja")
_PREVAILING = {  # in `transformers`, these keys of tokenizer_config.json replace a setting of a step in tokenizer.json
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
}
_UNKNOWN = ("[UNK]", "<unk>")
_CAPITALISED = re.compile("(##|▁|Ġ)?[A-Z][a-z]+")  # which no marker is, and no single byte


class UntokenizableWord(EngineError):
    """A word for which a tokenizer has no pieces."""

    def __init__(self, word: str, what: object, cause: object) -> None:
        super().__init__(f"{what} cannot cut {word[:40]!r} into pieces: {cause}")
        self.word = word


def _is_byte_level(step: Any) -> bool:
    if not isinstance(step, dict):
        return False
    return step.get("type") == "ByteLevel" or any(map(_is_byte_level, step.get("pretokenizers", ())))


def _markers(encoding: Any) -> Markers:
    """The special tokens round the one or two texts of an example encoding."""
    ids = encoding.ids
    first, second = ([at for at, own in enumerate(encoding.sequence_ids) if own == text] for text in (0, 1))
    if not first:  # it has no piece for the example
        return Markers(ids[: len(ids) // 2], ids[len(ids) // 2 :])
    if not second:
        return Markers(ids[: first[0]], ids[first[-1] + 1 :])
    middle = slice(first[-1] + 1, second[0])
    return Markers(ids[: first[0]], ids[second[-1] + 1 :], ids[middle], sum(map(bool, encoding.type_ids[middle])))


class Tokenizer:
    """The tokenizer that the text of a `tokenizer.json` describes. `what` names it in errors."""

    def __init__(self, text: str, what: object) -> None:
        self.text, self.what = text, what
        settings, self._kind = hub.parse_object(text, what), hub.library("tokenizers").Tokenizer
        try:
            self._inner = inner = self._opened()
            inner.encode_special_tokens = True  # a word that is spelled like a marker is a word like any other
            self.markers, self.pair_markers = _markers(inner.encode("a")), _markers(inner.encode("a", "a"))
        except Exception as error:  # the library raises nothing more specific
            raise EngineError(f"{what} is not a usable tokenizer: {error}") from None
        # Byte-level BPE knows the start of a word by the space before it.
        self.word_prefix = " " if _is_byte_level(settings.get("pre_tokenizer")) else ""
        model = settings["model"]
        named = (inner.token_to_id(name) for name in (model.get("unk_token"), *_UNKNOWN) if name)
        self.unknown: int | None = next((one for one in chain([model.get("unk_id")], named) if one is not None), None)

    def _opened(self) -> Any:
        inner = self._kind.from_str(self.text)
        inner.no_truncation()
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        return inner

    @cached_property
    def _for_texts(self) -> Any:
        """In a whole text, `[MASK]` or `<|im_start|>` is that special token."""
        return self._opened()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    @cached_property
    def size(self) -> int:
        return max(self.vocabulary.values(), default=0) + 1

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        """The text of each id."""
        by_id = {number: piece for piece, number in self.vocabulary.items()}
        return tuple(by_id.get(number, "") for number in range(self.size))

    @cached_property
    def case_warning(self) -> tuple[str, str] | None:
        """A message and a hint, if text is lower-cased although the vocabulary has capitals."""
        normalizer = self._inner.normalizer
        if normalizer is None or "A" in normalizer.normalize_str("A"):
            return None
        pieces = self._inner.get_vocab(with_added_tokens=False)
        if not (cased := sorted(filter(_CAPITALISED.fullmatch, pieces), key=pieces.get)):
            return None
        return (
            f"{self.what} lower-cases all text, so it never gives its pieces with capitals, such as {cased[0]!r}",
            'for a cased model, write {"do_lower_case": false} in the tokenizer_config.json of its folder, '
            "or turn off `lowercase` in a tokenizer.json that is named alone",
        )

    def word(self, word: str) -> list[int]:
        """At least one piece. A word of, say, zero-width spaces is all removed, and gets the unknown piece."""
        text = self.word_prefix + unicodedata.normalize("NFC", word) if word else ""
        try:
            ids: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        except Exception as error:
            raise UntokenizableWord(
                word, self.what, "it is not Unicode" if isinstance(error, TypeError) else error
            ) from None
        if self.unknown is not None:
            markers = [*self.markers.opening, *self.markers.closing]  # SentencePiece has them among its ordinary pieces
            return [self.unknown if one in markers else one for one in ids] or [self.unknown]
        if not ids:
            raise UntokenizableWord(word, self.what, "it gives none, and there is no unknown piece")
        return ids

    def whole(self, text: str) -> list[int]:
        """The pieces of a text as it stands, without markers round it."""
        try:
            ids: list[int] = self._for_texts.encode(text, add_special_tokens=False).ids
        except Exception as error:
            cause = "it is not Unicode" if isinstance(error, TypeError) else error
            raise UntokenizableWord(text, self.what, cause) from None
        return ids

    def __call__(self, sentences: Sequence[Sequence[str]]) -> Tokenized:
        """Each word is tokenized alone, so a piece never spans two."""
        known = {word: self.word(word) for word in dict.fromkeys(chain.from_iterable(sentences))}
        return joined(([[known[word] for word in words]] for words in sentences), self.markers)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some pieces, without special tokens."""
        return str(self._inner.decode([one for one in ids if one >= 0]))


def _optional_config(source: str, name: str) -> Config:
    """A file that few tokenizers depend on, so a cache that lacks it will do while the hub is out of reach."""
    try:
        path = hub.find(source, name, "tokenizer.json", "vocab.txt")
    except EngineError:
        path = None
    return Config(hub.parse_object(hub.read_text(path), path) if path else {}, f"{name} of {source}")


@lru_cache(maxsize=2)
def _configured(text: str, options: tuple[tuple[str, bool], ...], what: str) -> str:
    """The text of a `tokenizer.json`, with those of the `_PREVAILING` options that are given."""
    settings, is_changed = hub.parse_object(text, what), False
    for option, value in options:
        part, kind, key = _PREVAILING[option]
        if isinstance(step := settings.get(part), dict) and step.get("type") == kind and step.get(key) != value:
            step[key], is_changed = value, True
    return json.dumps(settings, ensure_ascii=False) if is_changed else text


def _added_tokens(source: str, options: Config) -> list[Any]:
    """The tokens that were added to a `vocab.txt`, in the order of their ids."""
    described, named = options.section("added_tokens_decoder").values, _optional_config(source, "added_tokens.json")
    found = {named.integer(token, low=0): {"content": token} for token in named.values}
    found |= {int(number): token for number, token in described.items()}
    kind = hub.library("tokenizers").AddedToken
    return [kind(**{key: x for key, x in token.items() if key != "__type"}) for _, token in sorted(found.items())]


def _from_word_list(path: Path, source: str) -> str:
    """Older BERT models have only `vocab.txt`."""
    options = hub.find_config(source, "tokenizer_config.json", "vocab.txt") or Config({}, "")
    given = options.values
    kind, lines = hub.library("tokenizers").BertWordPieceTokenizer, hub.read_text(path).rstrip("\n").split("\n")
    try:
        made = kind(
            {line.rstrip(" \t"): number for number, line in enumerate(lines)},
            lowercase=given.get("do_lower_case", True),
            strip_accents=given.get("strip_accents"),
            handle_chinese_chars=given.get("tokenize_chinese_chars", True),
        )
        made.add_tokens(_added_tokens(source, options))
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(f"{path} is not a list of BERT's word pieces: {error}") from None
    # The library writes the added tokens in no fixed order, and a model file's bytes must repeat.
    return json.dumps(json.loads(made.to_str()), ensure_ascii=False, sort_keys=True)


@lru_cache(maxsize=2)
def _parsed(text: str, what: str) -> Tokenizer:
    """A run asks several times, and a large vocabulary takes a second."""
    return Tokenizer(text, what)


def _is_file(source: str) -> bool:
    return os.path.isabs(source) and (os.path.isfile(source) or source.endswith(".json"))


def find_tokenizer(source: str, *witnesses: str) -> Tokenizer | None:
    """The tokenizer of a `tokenizer.json`, a folder or a hub name, as `hub.resolved` gives them."""
    if _is_file(source):
        return _parsed(hub.read_text(Path(source)), source)
    what = f"the tokenizer of {source}"
    if path := hub.find(source, "tokenizer.json", "vocab.txt", *witnesses):
        options = _optional_config(source, "tokenizer_config.json")
        given = tuple((key, options.flag(key, False)) for key in _PREVAILING if options.has(key))
        return _parsed(_configured(hub.read_text(path), given, what), what)
    if path := hub.find(source, "vocab.txt", *witnesses):
        return _parsed(_from_word_list(path, source), what)
    return None


def load_tokenizer(source: str) -> Tokenizer:
    if (found := find_tokenizer(source)) is None:
        raise EngineError(
            f"{source} has no tokenizer.json or vocab.txt; `save_pretrained` in `transformers` writes one"
        )
    return found


def side_files(source: str) -> dict[str, str]:
    """The texts of the files that `transformers` reads beside a tokenizer, which an export passes on."""
    if _is_file(source):
        return {}
    found = {name: hub.find(source, name, "tokenizer.json", "vocab.txt") for name in SIDE_FILES}
    return {name: hub.read_text(path) for name, path in found.items() if path}


def end_id(source: str, tokenizer: Tokenizer) -> int:
    """The piece that ends a text: the tokenizer's `eos_token`, or else the model's `eos_token_id`."""
    folder = os.path.dirname(source) if _is_file(source) else source
    options = hub.find_config(folder, "tokenizer_config.json", "config.json")
    token = options.values.get("eos_token") if options else None
    if (
        isinstance(name := token.get("content") if isinstance(token, dict) else token, str)
        and name in tokenizer.vocabulary
    ):
        return tokenizer.vocabulary[name]
    model = hub.find_config(folder, "config.json")
    if model and (ids := model.integers("eos_token_id", [], low=0, high=tokenizer.size - 1)):
        return ids[0]
    raise EngineError(f"{source} names no end token, as `eos_token` in tokenizer_config.json would")
