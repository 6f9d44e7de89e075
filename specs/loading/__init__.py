"""Loading a spec: read, merge `extends`, apply `--set`, paste vars, validate."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, Field

from specs import limits
from specs.diagnostics import Faults, SourceFile, Span, SpecError
from specs.document import merge, tree
from specs.document.interpolation import pasted
from specs.document.reader import open_source, read_document, source_of
from specs.document.tree import Scalar, Table
from specs.expressions.evaluator import Evaluator
from specs.expressions.names import check_name
from specs.expressions.values import FAILED
from specs.loading.resolved import resolved_text
from specs.lowering.assembly import Draft, assemble
from specs.settings.base import Section
from specs.settings.data import InlineData, Split
from specs.settings.inputs import InputSettings
from specs.settings.load import read_load
from specs.settings.options import OptionReader, as_table, with_known_keys
from specs.settings.read_data import read_data
from specs.settings.read_inputs import read_inputs
from specs.settings.spec import Plugins, Spec
from specs.settings.sweep import read_sweep
from specs.settings.training import TrainSettings

Inputs: TypeAlias = Mapping[str, InputSettings]

VERSION = 1
_MODEL_SECTIONS = ("parameters", "lookups", "blocks", "graph", "loss", "metrics", "outputs")
_SECTIONS = ("vars", "data", "inputs", *_MODEL_SECTIONS, "load", "train", "sweep")
_SHORTHANDS = {
    name: field.annotation.shorthand
    for name, field in TrainSettings.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


def _folder_name(name: str) -> str:
    if name in ("", ".", "..") or re.search(r"[/\\]", name) or not name.isprintable():
        raise ValueError(f"`name` must be usable as a folder's name, but found {name!r}")
    return name


class Header(Section):
    spec: Annotated[int, Field(ge=1)] = VERSION
    name: Annotated[str, AfterValidator(_folder_name)] | None = None
    dtype: Literal["float32", "float64"] = "float32"


def _check_version(document: Table) -> None:
    """A newer spec may mean anything, so nothing else is said of it."""
    node = document.get("spec")
    if not isinstance(node, Scalar):
        return
    if isinstance(version := tree.scalar_value(node.text), int | float) and version > VERSION:
        message = f"this spec is of format version {node.text}, but this Gradspec reads up to version {VERSION}"
        raise node.span.error(message, "upgrade Gradspec")


def _document(source: SourceFile, path: Path | None, overrides: Sequence[str], alone: bool, faults: Faults) -> Table:
    document = read_document(source, faults)
    _check_version(document)
    if alone and document.get("extends"):
        raise document.key_span("extends").error("this spec must stand alone, so it cannot have `extends`")
    return _overridden(merge.extended(document, path, _SHORTHANDS, faults), overrides, faults)


def _overridden(document: Table, overrides: Sequence[str | merge.Setting], faults: Faults) -> Table:
    document = merge.overridden(document, overrides, _SHORTHANDS, faults)
    _check_version(document)
    known = (*Header.model_fields, "extends", *_SECTIONS)
    return with_known_keys(document, "a spec", known, faults)


def _without_sweep(document: Table) -> Table:
    return replace(document, values={key: node for key, node in document.values.items() if key != "sweep"})


def _report_missing(document: Table, key: str, faults: Faults) -> None:
    for section, node in document.present():
        if isinstance(node, Table) and key in node.values and key not in document.values:
            message = f"a spec needs `{key}`, and this one is inside `{section}`"
            return faults.at(node.key_span(key), message, "take away its indent")
    return faults.at(document.key_span(key), f"a spec needs `{key}`")


def _opened(written: Table, faults: Faults) -> tuple[Table, OptionReader, Header]:
    """The document with its vars pasted, a reader of its settings, and its header."""
    document = pasted(written, faults)
    as_table(document.get("vars"), "`vars`", faults)
    reader = OptionReader(Evaluator(document.get("vars"), faults))
    own = replace(document, values={key: node for key, node in document.values.items() if key in Header.model_fields})
    return document, reader, reader.section(Header, own, "a spec", document.span)


def _validated(
    written: Table, path: Path | None, plugins: Plugins, faults: Faults, saved: Inputs | None = None
) -> Spec:
    document, reader, header = _opened(written, faults)
    data = FAILED if document.get("data") else InlineData.model_construct(train=Split())
    if table := as_table(document.get("data"), "`data`", faults, "write {train: FILE}"):
        data = reader.evaluator.guarded(reader.frame, partial(read_data, reader, table, document.key_span("data")))
    inputs = read_inputs(reader, document.get("inputs"), data, saved or {})
    if isinstance(section := document.get("inputs"), Table):
        for name in inputs:
            check_name(name, section.key_span(name), "input", faults)
    train = reader.section(TrainSettings, document.get("train") or Table({}, document.span), "`train`", document.span)
    load = read_load(reader, document.get("load"))
    sweep = read_sweep(reader, document, written)
    for key in ("inputs", "loss"):
        if (node := document.get(key)) is None or (isinstance(node, Table) and not any(node.present())):
            _report_missing(document, key, faults)
    if faults:
        assemble(Draft(document, "float32", data, inputs, train, plugins), None)
        raise SpecError()
    name = header.name or (path.stem if path else "spec")
    text = resolved_text(_without_sweep(document), {**header.model_dump(), "name": name}, data, inputs, load, train)
    if len(text.encode(errors="replace")) > limits.SPEC_BYTES:
        raise limits.exceeded(document.span, "the spec is too large once it is resolved", "4 MiB")
    return Spec(name, header.dtype, data, inputs, load, train, text, path, plugins, document, written, sweep)


def _load(
    source: SourceFile,
    path: Path | None,
    overrides: Sequence[str],
    plugins: Plugins | None,
    saved: Inputs | None,
    alone: bool = False,
) -> Spec:
    faults = Faults()
    with faults.reported(), limits.deep_stack(Span(source, 0, 0)):
        spec = _validated(_document(source, path, overrides, alone, faults), path, dict(plugins or {}), faults, saved)
    return spec


def validated(written: Table, path: Path | None, plugins: Plugins, settings: Sequence[merge.Setting] = ()) -> Spec:
    """A spec from its merged document. No file is read again, so a later edit of one changes nothing."""
    faults = Faults()
    with faults.reported(), limits.deep_stack(written.span):
        spec = _validated(_overridden(written, settings, faults), path, plugins, faults)
    return spec


def varied(spec: Spec, settings: Sequence[merge.Setting]) -> Spec:
    """The spec with more settings and no `sweep`."""
    return validated(_without_sweep(spec.written), spec.path, spec.plugins, settings)


def load(
    path: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    plugins: Plugins | None = None,
    *,
    saved: Inputs | None = None,
) -> Spec:
    """Read a spec and validate its settings. `overrides` are `KEY=VALUE`, as `--set` takes them.

    The graph is checked by `lower`; but if the settings have faults, the graph's are reported with them. `saved` are
    the inputs of a run that is resumed, which stand in for the files of a pretrained model that are out of reach.
    """
    return _load(open_source(Path(path)), Path(path).absolute(), overrides, plugins, saved)


def run_name(path: Path, overrides: Sequence[str] = ()) -> str:
    """The name under which a spec's runs lie. Nothing else in it is validated or looked up."""
    source, faults = open_source(path), Faults()
    with faults.reported(), limits.deep_stack(Span(source, 0, 0)):
        *_, header = _opened(_document(source, path.absolute(), overrides, False, faults), faults)
    return header.name or path.stem


def loads(
    text: str,
    overrides: Sequence[str] = (),
    plugins: Plugins | None = None,
    *,
    source: str = "<spec>",
    folder: Path | None = None,
) -> Spec:
    """Like `load`, from text. Errors name it `source`, and its paths are relative to `folder`.

    With no `folder` the text must stand alone, as a model file's does: `extends` is refused.
    """
    return _load(
        source_of(text, source, (folder or Path()).absolute()), None, overrides, plugins, None, alone=folder is None
    )
