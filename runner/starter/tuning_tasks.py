"""What a data file asks of a pretrained model: which fields it reads, and what it predicts. For `init --pretrained`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from runner.console import warn
from runner.data.formats.base import folded, matching, shortened
from runner.data.formats.folders import files_under
from runner.data.sources import File
from runner.data.text_files import TextFile
from runner.errors import RunnerError
from runner.starter.column_types import Column, TableFacts
from runner.starter.inspection import inspect_table, opened
from runner.starter.table import target_column
from runner.starter.wording import data_lines, listed, missing_option, quoted, scalar

_ANSWERS = ("answer", "response", "output", "completion", "reply", "summary", "target")
_PROMPTS = ("system", "instruction", "context", "question", "prompt", "query", "input")  # in the order that is usual
_LABELS = ("label", "labels", "target", "class", "category", "score")
_WORDS = ("tokens", "words", "form", "token", "word")
_TURNS = (("role", "content"), ("from", "value"))  # the keys of a chat's message: who speaks, and what they say
_ANSWERERS = ("assistant", "gpt")
_SAMPLED_LINES = 1000


@dataclass(frozen=True)
class Task:
    # What is predicted: a class, a number, a tag for each word, an answer, or else the text itself
    kind: Literal["label", "number", "tags", "answer", "text"]
    data: Sequence[str]  # the lines of the section `data`
    sources: Sequence[str]  # the fields that the model reads
    target: str = ""
    options: str = ""  # of the target's input
    examples: int = 0  # 0 if they were not counted
    has_spans: bool = False  # the tags are BIO
    assumptions: Sequence[str] = field(default_factory=list)


def _data(source: str, *lines: str) -> list[str]:
    return ["data:", f"  train: {quoted(source)}", *lines, "  valid: 0.1"]


def _are_spans(tags: Sequence[Any]) -> bool:
    return any(str(tag).startswith("B-") for tag in tags) and all(
        re.fullmatch(r"O|[BIES]-.+", str(tag)) for tag in tags
    )


def of_pictures(data: Path, splits: Sequence[str], target: str | None) -> Task:
    """A folder with a folder for each class."""
    if target:
        raise RunnerError(f"the folders of {data} are the classes, so it takes no --target")
    return Task("label", splits, ["image"], "label", examples=len(list(files_under(File(str(data), data)))))


def of_lines(source: str) -> Task:
    return Task("text", _data(source, "  format: lines"), ["text"], assumptions=["Each line is taken for one text."])


def of_treebank(source: str, target: str | None) -> Task:
    return Task("tags", _data(source), ["form"], target or "upos")


def of_columns(data: Path, source: str, target: str | None) -> Task:
    """CoNLL columns, with the word first and the tag last."""
    if target:
        raise RunnerError(f"the columns of {data} have no names, so it takes no --target; its last column is the tag")
    lines = (line.strip() for _, line in islice(TextFile(File(str(data), data), None, []).lines(), _SAMPLED_LINES))
    rows = [line.split("\t") if "\t" in line else line.split() for line in lines if line and not line.startswith("#")]
    if len(rows := [row for row in rows if row[0] != "-DOCSTART-"]) < 2 or len(rows[0]) < 2:
        raise RunnerError(f"{data} needs a word and its tag on each line")
    columns = listed(["word", *["_"] * (len(rows[0]) - 2), "tag"])
    settings = _data(source, "  format: conll", f"  columns: {columns}")
    notes = ["The first column is taken for the word, and the last for its tag."]
    return Task(
        "tags", settings, ["word"], "tag", has_spans=_are_spans([row[-1] for row in rows[1:]]), assumptions=notes
    )


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The values in nested objects, by their paths. Of a list of objects, only the first is followed."""
    if isinstance(value, Mapping):
        for key, one in value.items():
            yield from _leaves(one, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield from _leaves(value[0], f"{path}.0")
    else:
        yield path, value


def _first_cells(data: Path, facts: TableFacts) -> dict[str, list[Any]]:
    reader, cells = opened(data, facts.settings, facts.settings.get("columns", [])), defaultdict(list)
    for original in islice(next(reader.chunks()).originals, _SAMPLED_LINES):
        for path, value in _leaves(reader.mapping(original), ""):
            cells[path].append(value)
    return cells


def _named(fields: Sequence[str], names: Sequence[str]) -> list[str]:
    """The fields that have one of these names, in the order of the names."""
    return [one for name in names for one in fields if folded(one.rpartition(".")[2]) == name]


def _tagging(cells: Mapping[str, list[Any]], target: str | None) -> tuple[str, str] | None:
    """A list of words, and a list of as many tags."""
    lists = {name: own for name, own in cells.items() if all(isinstance(cell, list) for cell in own)}
    texts = [name for name, own in lists.items() if all(isinstance(word, str) for cell in own for word in cell)]
    if not (words := next(iter(_named(texts, _WORDS) or texts), None)):
        return None
    lengths = list(map(len, lists[words]))
    tags = [name for name, own in lists.items() if name != words and list(map(len, own)) == lengths]
    if target:
        return (words, target) if target in tags else None
    return (words, tags[-1]) if tags else None


def _chat(data: Path, facts: TableFacts, cells: Mapping[str, list[Any]]) -> tuple[list[str], str] | None:
    """If a field lists the messages of a chat: the paths of those before the first answer, and that of the answer."""
    fields = ((path.removesuffix(f".0.{role}"), role, text) for path in cells for role, text in _TURNS)
    name, role, text = next((one for one in fields if f"{one[0]}.0.{one[2]}" in cells), ("", "", ""))
    if name not in (one.name for one in facts.columns):
        return None
    reader, places = opened(data, facts.settings, []), set()
    for original in (one for records in reader.chunks() for one in records.originals):
        turns = messages if isinstance(messages := reader.mapping(original).get(name), list) else []
        speakers = [turn.get(role) if isinstance(turn, Mapping) else None for turn in turns]
        places.add(next((at for at, speaker in enumerate(speakers) if speaker in _ANSWERERS), 0))
    if len(places) > 1 or not (place := places.pop()):
        raise RunnerError(
            f"each chat in `{name}` of {data} needs as many messages before the assistant's first, and at least one; "
            "or else give the file a field for the prompt and one for the answer"
        )
    return [f"{name}.{at}.{text}" for at in range(place)], f"{name}.{place}.{text}"


def _label(facts: TableFacts, target: str | None) -> Column:
    """The column that is named; or else one with a usual name, or the only one that holds classes."""
    if not target and "columns" not in facts.settings:
        possible = [one.name for one in facts.columns if one.kind in ("category", "code", "quantity")]
        classes = [one.name for one in facts.columns if one.kind in ("category", "code")]
        target = next(iter(_named(possible, _LABELS) or (classes if len(classes) == 1 else [])), None)
    return target_column(facts, target)


def _texts(facts: TableFacts, cells: Mapping[str, list[Any]]) -> list[str]:
    """The fields of running text; or failing those, any with several words."""

    def has_words(own: Sequence[Any]) -> bool:
        return 2 * sum(isinstance(cell, str) and len(cell.split()) > 1 for cell in own) > len(own)

    kinds = {one.name: one.kind for one in facts.columns}
    found = [name for name, own in cells.items() if kinds.get(name) == "text" or (name not in kinds and has_words(own))]
    return found or [name for name, own in cells.items() if has_words(own) and kinds.get(name) != "date"]


def _answering(facts: TableFacts, cells: Mapping[str, list[Any]], target: str | None) -> tuple[list[str], str] | None:
    """The fields of a prompt and that of its answer, which is empty if there is only one text. None for classes."""
    strings = [name for name, own in cells.items() if any(isinstance(cell, str) for cell in own)]
    texts, answers = _texts(facts, cells), _named(strings, _ANSWERS[:-1])
    classes = [one.name for one in facts.columns if one.kind in ("category", "code", "quantity", "id")]
    if target:
        target = next((strings[at] for at in matching(target, strings)), target)
    if (target in classes and target not in answers + texts) or (not (target or answers) and _named(classes, _LABELS)):
        return None
    if not (answer := target or next(iter(_named(strings, _ANSWERS) or texts[1:][-1:]), None)):
        return (texts, "") if texts else None
    others = [name for name in strings if name != answer]
    if not (prompts := _named(others, _PROMPTS) or [name for name in texts if name != answer]):
        return [answer], ""
    return prompts, answer


def of_table(
    data: Path, format: str, source: str, target: str | None, reads: Literal["pictures", "text"], writes: bool
) -> Task:
    """`writes` says whether the model can generate text."""
    facts = inspect_table(data, format, target)
    cells, settings = _first_cells(data, facts), [*data_lines(source, facts), "  valid: 0.1"]
    common: dict[str, Any] = {"examples": facts.rows, "assumptions": facts.assumptions}
    if reads == "text" and (tagging := _tagging(cells, target)):
        words, tags = tagging
        return Task(
            "tags", settings, [words], tags, has_spans=_are_spans([x for own in cells[tags] for x in own]), **common
        )
    if writes and not target and (chat := _chat(data, facts, cells)):
        common["assumptions"] = [*facts.assumptions, "Of each chat, only the assistant's first answer is learned."]
        return Task("answer", settings, *chat, **common)
    if writes and (answering := _answering(facts, cells, target)):
        return Task("answer" if answering[1] else "text", settings, *answering, **common)
    warn(facts.warnings)
    label = _label(facts, target)
    pictures = [one.name for one in facts.columns if one.kind == "picture"]
    sources = pictures[:1] if reads == "pictures" else [name for name in _texts(facts, cells) if name != label.name][:2]
    if not sources:
        raise RunnerError(f"the model reads {reads}, but no other column of {data} holds any")
    if unused := [shortened(one.name) for one in facts.columns if one.name not in (*sources, label.name)]:
        common["assumptions"] = [*facts.assumptions, f"Left out: {', '.join(unused)}."]
    if label.kind == "quantity":
        return Task("number", settings, sources, label.name, missing_option([label]), **common)
    return Task(
        "label",
        [*settings, f"  stratify: {scalar(label.name)}"],
        sources,
        label.name,
        missing_option([label]),
        **common,
    )
