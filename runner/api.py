"""The Python API: `train`, `load` and `Model`, which takes records in place of files."""

import json
import os
import re
import signal
import threading
import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import specs
from engine.core.parameters import Lookup
from engine.eager.collection import Collection, collection_of
from engine.ops.host import CustomOp
from runner.console import say
from runner.data.dataset import load_records
from runner.data.formats.base import folded, plain
from runner.data.formats.in_memory import cell_of, from_memory, rows_of
from runner.data.formats.rows import plain_rows
from runner.data.negatives import review_negatives
from runner.data.places import naming_records, whole
from runner.data.predictions.stream import predict_records
from runner.data.requests import for_evaluation
from runner.distillation import open_teachers
from runner.errors import Interrupted, RunnerError
from runner.files.run_folder import RunFolder
from runner.inference.evaluate import Evaluator
from runner.inference.generate import Generator, Query
from runner.inference.predict import Predictor
from runner.model.session import Session, find_model_file, load_model, restored
from runner.options import Options
from runner.training import run
from runner.training.checkpoint import load_for_training
from specs import Diagnostic
from specs.settings.data import TextData

PathLike: TypeAlias = str | os.PathLike[str]
Overrides: TypeAlias = Mapping[str, Any] | Sequence[str]
Plugins: TypeAlias = Sequence[PathLike | CustomOp]
Examples: TypeAlias = Iterable[Mapping[str, Any]] | Mapping[str, Any]  # rows, columns, or a data frame

# What differs between two warnings of one cause: quoted values and numbers, but not the names in backticks.
_DETAILS = re.compile(r"""(`[^`]*`)|(?<!\w)(?:'[^']*'|"[^"]*")(?:, )?|-?\d[\d,.]*%?|s\b""")


def _as_yaml(value: Any, indent: int | None = None) -> str:
    """Writes a value as JSON, whose quoted strings mean the same in every version of YAML."""

    def convert(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, Mapping):
            return dict(other)
        raise RunnerError(f"a spec holds text, numbers, lists and mappings, but found a {type(other).__name__}")

    return json.dumps(plain(value), ensure_ascii=False, indent=indent, default=convert)


def _options(overrides: Overrides, plugins: Plugins, device: str, threads: int | None) -> Options:
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_as_yaml(value)}" for key, value in overrides.items()]
    listed = [plugins] if isinstance(plugins, str | os.PathLike | CustomOp) else plugins
    if not all(isinstance(one, str | os.PathLike | CustomOp) for one in listed):
        raise RunnerError("a plugin is a file, or a function that is marked with @engine.custom_op")
    return Options(
        [overrides] if isinstance(overrides, str) else list(overrides),
        [one if isinstance(one, CustomOp) else Path(one) for one in listed],
        device,
        threads,
    )


def _rows(records: Any, files: Container[str]) -> Sequence[Mapping[str, Any]]:
    if hasattr(records, "to_dict"):  # pandas
        records = records.to_dict("series") or []
    if isinstance(records, Mapping):
        counts = {
            len(x) if hasattr(x, "__len__") and not isinstance(x, str | bytes) else None for x in records.values()
        }
        if None in counts or len(counts) != 1:
            raise RunnerError("a mapping of records needs columns of one length; for a single record, pass [record]")
        if all(isinstance(key, str) for key in records):
            return rows_of(records, files)
        records = [dict(zip(records, row, strict=True)) for row in zip(*records.values(), strict=True)]
    rows = list(records) if isinstance(records, Iterable) and not isinstance(records, str) else [records]
    for row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
            raise RunnerError(f"a record maps the names of fields to their values, but found {row!r:.80}")
    is_file = {key: folded(key) in files for key in set().union(*rows)}
    return [{key: cell_of(value, is_file[key]) for key, value in row.items()} for row in rows]


class Model:
    """A trained model, as `train` and `load` return it. Each program is compiled on first use, and then cached.

    Threads may share it, and their calls take turns. A pickle holds its present weights, and needs no file.
    """

    def __init__(self, path: Path, session: Session, options: Options | None = None) -> None:
        self._start(path, session, options or Options())
        folder = RunFolder(path.parent)
        in_a_run = path in folder.files and folder.summary.is_file()
        self.summary: dict[str, Any] = json.loads(folder.summary.read_text("utf-8")) if in_a_run else {}

    def _start(self, path: Path, session: Session, options: Options) -> None:
        plugins = [one.absolute() if isinstance(one, Path) else one for one in options.plugins]
        self.path, self._session = path, session
        self._options = replace(options, overrides=(), plugins=plugins)  # the session's spec has the overrides
        self._lock = threading.RLock()  # running totals, carried state and encoders serve one call at a time
        self._causes: set[str] = set()  # of the warnings so far
        for table in session.model.collection.values():
            if isinstance(table, Lookup):  # apply the lazy decay now, since a later optimizer would not track it
                table.decay_lazily(False)

    def __getstate__(self) -> tuple[Any, ...]:
        with self._lock:
            file, has_teachers = self._session.model_file(), bool(self._session.encoders.teachers.present)
        return self.path, file, replace(self._options), has_teachers, self.summary

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        path, file, options, has_teachers, self.summary = state
        self._start(path, session := restored(lambda: file, path, options), options)
        if has_teachers:
            self._warn(open_teachers(session.encoders, session.model, required=False))
            for teacher in session.encoders.teachers.present:
                teacher.backend = options.backend

    def _warn(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Warns once of each cause. Python's own filter would repeat a warning for each new row and value."""
        for one in diagnostics:
            if (cause := _DETAILS.sub(r"\1", one.message)) not in self._causes:
                warnings.warn(one.render("warning").replace("warning: ", "", 1), stacklevel=3)
                self._causes.add(cause)

    @cached_property
    def parameters(self) -> Collection:
        return collection_of(self._session.model.collection)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._session)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._session)

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self._session)

    def _examples(self, records: Examples) -> Sequence[Mapping[str, Any]]:
        if isinstance(self._session.spec.data, TextData):
            raise RunnerError("a model of running text takes no records; use generate, or the commands on a file")
        return _rows(records, self._session.encoders.file_fields)

    def predict(self, records: Examples) -> list[dict[str, Any]]:
        """Returns the spec's outputs for each record, in order."""
        rows = self._examples(records)
        with self._lock:
            predictor = self._predictor
            if not rows:
                return []
            found, diagnostics = predict_records(self._session.encoders, from_memory(rows), predictor.inputs, predictor)
            self._warn(diagnostics)
        return plain_rows(found)

    def evaluate(self, records: Examples) -> dict[str, float]:
        """Returns the loss and the metrics over the records."""
        if not (rows := self._examples(records)):
            raise RunnerError("there are no records to evaluate")
        with self._lock:
            dataset = load_records(self._session.encoders, from_memory(rows))
            split, request = dataset.splits["test"], for_evaluation(dataset.encoders, with_teachers=False)
            self._warn([*dataset.warnings, *review_negatives(self._session.model, split, "the records")])
            with naming_records(whole(lambda: from_memory(rows)(request))):
                found = self._evaluator(batches := split.evaluation(self._session.spec.train))
            self._warn(self._evaluator.review())
            if failure := self._evaluator.failure("the records", found, batches):
                self._warn([Diagnostic("", 0, 0, failure)])
        return found

    def generate(
        self,
        prompt: str = "",
        *,
        length: int | None = None,
        temperature: float = 1.0,
        seed: int = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        beam: int = 1,
        stop: str | Sequence[str] = (),
    ) -> str:
        """Returns the prompt followed by a language model's continuation."""
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        with self._lock:
            return self._generator(Query(prompt, length, temperature, seed, top_k, top_p, beam, stops))

    def __repr__(self) -> str:
        return f"<Model {self._session.spec.name} from {self.path}: {self.parameters.count():,} parameters>"


def train(
    spec: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = None,
    resume: bool = False,
    overrides: Overrides = (),
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
) -> Model:
    """Trains a spec, given as a file or a mapping, into a run folder. Returns the model with the best weights."""
    options, folder = _options(overrides, plugins, device, threads), None if out is None else Path(out)
    if isinstance(spec, Mapping):
        source = specs.loads(_as_yaml(spec, indent=2), options.overrides, options.operators, folder=Path())
    else:
        source = load_for_training(Path(spec), folder, resume, options)
    try:
        result = run.train(source, folder, resume, options)
    except Interrupted as stop:  # the run has been saved, and the signal now has its usual effect
        say(str(stop))
        raise (KeyboardInterrupt() if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)) from None
    if result.failure:
        warnings.warn(result.failure, stacklevel=2)
    return Model(result.folder.best, result.session, options)


def load(
    path: PathLike,
    *,
    last: bool = False,
    overrides: Overrides = (),
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
) -> Model:
    """Loads a model file, a run folder or a spec's newest run, with its best weights or its `last` ones."""
    options = _options(overrides, plugins, device, threads)
    file = find_model_file(Path(path), options, last)
    return Model(file, load_model(file, options), options)
