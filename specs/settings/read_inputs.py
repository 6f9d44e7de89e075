"""Reading the `inputs` section, and checking each input against the data's format."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from engine.core.errors import EngineError
from specs.diagnostics import Span, suggest
from specs.document import tree
from specs.document.tree import Node
from specs.expressions import syntax
from specs.expressions.parser import written
from specs.expressions.syntax import Expression
from specs.expressions.values import FAILED
from specs.pretrained import hub
from specs.settings.data import SOURCE_FIELD, DataSettings, SentenceData, TextData, grouped_rows, names_of
from specs.settings.inputs import (
    INPUT_TYPES,
    ClassesInput,
    InputFault,
    InputSettings,
    RaggedAxis,
    VocabularyInput,
    input_axes,
)
from specs.settings.options import OptionReader, as_table


def _input(reader: OptionReader, name: str, node: Node, saved: InputSettings | None) -> Any:
    call = reader.evaluator.as_call(written(node), reader.frame, "an input")
    assert INPUT_TYPES, "no input type is registered: import runner.data before loading a spec"
    if call.name not in INPUT_TYPES:
        raise reader.evaluator.unknown_kind(call, "input type", INPUT_TYPES)
    kind = INPUT_TYPES[call.name]
    field = name if kind.model_fields["field"].annotation is str else (name,)
    default = {} if call.option("field") else {"field": field}
    if (settings := reader.from_call(kind, call, f"an input of type {call.name}", default)) is FAILED:
        return FAILED
    # These are evaluated again, since validation leaves plain text, which does not know its folder.
    texts = {key: reader.evaluator.setting(x, str, reader.frame) for key in kind.source_keys if (x := call.option(key))}
    found: dict[str, Any] = {key: hub.resolved(text) for key, text in texts.items() if getattr(settings, key)}
    if isinstance(settings, ClassesInput) and settings.classes and (given := call.option("classes")):
        found["classes"] = _classes(reader, given, settings.classes, saved)
    try:
        return settings.model_copy(update=found).completed()
    except EngineError as error:
        if saved is not None and saved.type == settings.type:
            return settings.model_copy(update={key: getattr(saved, key) for key in saved.hub_keys} | found)
        raise (call.option(kind.source_keys[0]) or call).span.error(error.message) from None


def _configured_classes(source: str) -> tuple[str, ...]:
    if (config := hub.find_config(source, "config.json")) is None:
        raise EngineError(f"{source} has no config.json")
    if (names := config.class_names()) is None:
        raise EngineError(f"the config.json of {source} has no `id2label` that names each class from 0 on")
    return tuple(names)


def _classes(
    reader: OptionReader, given: Expression, classes: tuple[str, ...], saved: InputSettings | None
) -> tuple[str, ...]:
    """The classes that are listed, or those of the model that is named."""
    if len(classes) == 1 and not isinstance(syntax.bare(given), syntax.List):
        try:
            return _configured_classes(hub.resolved(reader.evaluator.setting(given, str, reader.frame)))
        except EngineError as error:
            if isinstance(saved, ClassesInput) and saved.classes:
                return saved.classes
            raise given.span.error(str(error), "`classes` is a list, or a model's hub name or folder") from None
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise given.span.error(f"the class `{repeated[0]}` is listed twice")
    return classes


def _with_shared_classes(own: VocabularyInput, owner: str, theirs: VocabularyInput, span: Span) -> VocabularyInput:
    classes = theirs.classes if isinstance(theirs, ClassesInput) else None
    if not isinstance(own, ClassesInput):
        if classes:
            raise span.error(f"type {own.type} needs an unknown row, but `{owner}` has only its `classes`")
        return own
    if own.classes not in (None, classes):
        raise span.error(f"the classes are those of `{owner}`", "give `classes` to that input alone")
    return own.model_copy(update={"classes": classes})


def _with_shared_subwords(own: VocabularyInput, owner: str, theirs: VocabularyInput, span: Span) -> VocabularyInput:
    size, own_size = (one.tokenization and one.tokenization.subwords for one in (theirs, own))
    if own_size not in (None, size):
        raise span.error(f"the vocabulary is that of `{owner}`", "give `subwords` to that input alone")
    if size and not (own.tokenization and own.tokenization.split == "space"):
        raise span.error(f"`{owner}` has `subwords`, which only `tokens` that are split at spaces can share")
    return own.model_copy(update={"subwords": size}) if size else own


def _with_vocab_owner(name: str, inputs: Mapping[str, Any], span: Span) -> Any:
    """The input's settings, with `vocab` followed to the input that has none."""
    chain, own = [name], inputs[name]
    while (other := inputs[chain[-1]].vocab) is not None:
        if other not in inputs:
            raise span.error(f"there is no input `{other}`", suggest(other, [one for one in inputs if one != name]))
        if other in chain:
            raise span.error(f"`vocab` goes in a cycle: {' -> '.join([*chain, other])}", "one input must have none")
        if (theirs := inputs[other]) is FAILED:
            return FAILED
        if not isinstance(theirs, VocabularyInput):
            raise span.error(f"`{other}` is of type {theirs.type}, which has no vocabulary to share")
        if own.vocabulary_kind != theirs.vocabulary_kind:
            kind = own.vocabulary_kind or theirs.vocabulary_kind
            raise span.error(f"{kind} can share a vocabulary only with other {kind}")
        chain.append(other)
    if not chain[1:]:
        return own
    own = _with_shared_subwords(own, chain[-1], inputs[chain[-1]], span)
    return _with_shared_classes(own, chain[-1], inputs[chain[-1]], span).model_copy(update={"vocab": chain[-1]})


def _sentence_faults(name: str, settings: InputSettings, data: SentenceData) -> Iterator[InputFault]:
    if settings.per_example:
        message = f"format `{data.format}` has a value for each word, but type {settings.type} needs one a sentence"
        yield "type", message, "use `tags` for a target, and `tokens` for what the model reads"
    known = data.known_fields or ()
    for key, field in zip(settings.field_keys, settings.fields, strict=False):
        if not data.has_field(field):
            reminder = f"`{key}` says which the input reads" if field == name or key != "field" else ""
            yield key, f"the data has no field `{field}`", "; ".join(filter(None, [suggest(field, known), reminder]))


def _may_come_from_elsewhere(settings: InputSettings, data: DataSettings) -> bool:
    """Whether its fields may be a source's name, or come from a source that is unlike `data` itself."""
    corpora = data.train.corpora

    def is_elsewhere(field: str) -> bool:
        if field == SOURCE_FIELD and names_of(corpora):
            return True
        answers = [corpus.settings.has_field(field) for corpus in corpora]
        return None in answers or (True in answers and not data.has_field(field))

    return all(map(is_elsewhere, settings.fields))


def _format_faults(name: str, settings: InputSettings, data: DataSettings | None) -> Iterator[InputFault]:
    yield from settings.format_faults(name, data)
    if isinstance(data, TextData) and not settings.reads_running_text:
        yield "type", f"format `text` gives only tokens, but `{name}` is of type {settings.type}", ""
    if isinstance(data, SentenceData) and not _may_come_from_elsewhere(settings, data):
        yield from _sentence_faults(name, settings, data)


def _has_ragged_rows(name: str, settings: InputSettings, data: DataSettings | None) -> bool:
    _, *row = input_axes(data, {name: settings})[name] or ()
    return any(isinstance(axis, RaggedAxis) and not axis.nested for axis in row)


def read_inputs(
    reader: OptionReader, section: Node | None, data: DataSettings | None, saved: Mapping[str, InputSettings]
) -> dict[str, Any]:
    """Each input's settings, or `FAILED`. What a model's files cannot be found to tell is taken from `saved`."""
    if (table := as_table(section, "`inputs`", reader.faults, "write NAME: TYPE for each, with no dashes")) is None:
        return {}
    guarded, frame = reader.evaluator.guarded, reader.frame
    inputs = {
        name: guarded(frame, partial(_input, reader, name, node, saved.get(name))) for name, node in table.present()
    }
    for name, settings in inputs.items():
        if isinstance(settings, VocabularyInput):
            span = tree.span_at(table, [name, "vocab"])
            inputs[name] = guarded(frame, partial(_with_vocab_owner, name, inputs, span))
        if settings is FAILED:
            continue
        for key, message, hint in _format_faults(name, settings, data):
            reader.faults.at(tree.span_at(table, [name, key]), message, hint)
        if grouped_rows(data) and _has_ragged_rows(name, settings, data):
            needs = "with `window` or `group`, a row needs `tokens` or a value of one fixed shape"
            hint = "for one value in each row, use type `category`, `label` or `number`"
            reader.faults.at(tree.span_at(table, [name]), f"{needs}, but `{name}` is ragged", hint)
            inputs[name] = FAILED  # no tensor can have its axes
    return inputs
