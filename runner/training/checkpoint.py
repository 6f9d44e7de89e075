"""Writing and restoring checkpoints, so that a run's files are consistent whenever it is killed.

`last.h5` is the single source of truth. It holds the best weights so far and the length of `metrics.jsonl`, so a
resumed run restores `best.h5` and the log to their state at that time, and then repeats the lost steps.
"""

import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import specs
from engine.backends.process_group import ProcessGroup
from engine.core.errors import EngineError
from engine.training.step import Step
from runner.console import say
from runner.errors import Diverged, RunnerError
from runner.files import atomic, run_folder
from runner.files.hdf5 import Value
from runner.files.metrics_log import MetricsLog, NullLog, kept_length
from runner.files.model import ModelFile, add_prefix, arrays, assign, has_nan, is_count, require_array, strip_prefix
from runner.files.run_folder import RunFolder
from runner.model.fingerprint import Fingerprint
from runner.model.session import Session, saved_spec
from runner.options import Options
from runner.training import changes
from runner.training.history import History
from runner.training.learner import Learner
from specs import Spec, SpecError
from specs.loading import run_name

_MAY_CHANGE = r"name|load|train\.(epochs|steps|patience|checkpoint_every)"  # what a resumed run may change
# Under /training: counters, counters that cannot exceed the step, and arrays that are never NaN.
_COUNTS = re.compile(r"log_length|history/\w+/examples")
_STEPS = re.compile(r"optimizer/(steps|counts/.*)|history/best/step")
_NUMBERS = re.compile(r"(optimizer/(slots|decay)|history/best/parameters)/.*|history/(scores|losses|\w+/sums)")


def load_for_training(path: Path, out: Path | None, resume: bool, options: Options) -> Spec:
    """Loads a spec. To resume, its checkpoint stands in for a model that gave it `classes` or a picture's `shape`."""
    try:
        return options.load_spec(path)
    except SpecError:
        folder = run_folder.find(run_name(path, options.overrides), out, resume) if resume else None
        if folder is None or not folder.last.exists():
            raise
    saved = saved_spec(ModelFile.read(folder.last), folder.last, options)
    return specs.load(path, options.overrides, options.operators, saved=saved.inputs)


def _fixed_settings(spec: Spec) -> dict[str, Any]:
    """Returns the settings that a resumed run must keep, with the vars that they use."""
    return changes.without_unused_vars(changes.comparable_settings(spec, _MAY_CHANGE))


def _refuse(path: Path, what: str, found: list[str]) -> None:
    problem = f"cannot resume {path.parent}: {what} has changed since the run began"
    changes.raise_if_changed(problem, found, "a new run without --resume")


def check_same_spec(path: Path, before: Spec, now: Spec) -> None:
    _refuse(path, "the spec", changes.diff_settings(_fixed_settings(before), _fixed_settings(now)))


def check_same_data(path: Path, checkpoint: ModelFile, now: Fingerprint) -> None:
    _refuse(path, "the data", changes.diff_data(Fingerprint.saved(checkpoint.training), now))


def check_ranks_agree(group: ProcessGroup, spec: Spec, fingerprint: Fingerprint) -> None:
    jobs = group.all_gather({"spec": repr((_fixed_settings(spec), spec.train)), "data": fingerprint.examples})
    for rank, job in enumerate(jobs):
        if different := [what for what in job if job[what] != jobs[0][what]]:
            raise RunnerError(
                f"ranks 0 and {rank} differ in their {different[0]}; all train one model, so they must agree"
            )


def _check_values(checkpoint: ModelFile) -> None:
    steps = checkpoint.position.step
    for key, value in checkpoint.training.items():
        if (_COUNTS.fullmatch(key) or _STEPS.fullmatch(key)) and not is_count(value):
            raise EngineError(f"{key} is no count")
        if _STEPS.fullmatch(key) and not (steps if key == "optimizer/steps" else 0) <= np.asarray(value) <= steps:
            raise EngineError(f"{key} is {value}, but the weights are from step {steps}")
        if _NUMBERS.fullmatch(key) and isinstance(value, np.ndarray) and has_nan(value):
            raise EngineError(f"{key} holds NaN")


def _move_slots(training: dict[str, Value], step: Step) -> None:
    """Copies the optimizer's slots one at a time, and leaves views in their place, so that memory holds them once."""
    for slot in (slot for slots in step.slots.values() for slot in slots.values()):
        value = training.get(key := f"optimizer/slots/{slot.name}")
        if isinstance(value, np.ndarray) and value.shape == slot.shape:
            slot.assign(value)
            training[key] = slot.values


def restore(path: Path, checkpoint: ModelFile, learner: Learner, history: History) -> int:
    """Restores a checkpoint, and returns the length that the log had when it was written."""
    _move_slots(checkpoint.training, learner.step)
    state, step = arrays(checkpoint.training), learner.step
    assign(step.trace.collection, checkpoint.weights | strip_prefix("unaveraged", state), path)
    try:
        _check_values(checkpoint)
        learner.restore(strip_prefix("optimizer", state))
        for name, average in step.averages().items():
            require_array(state, f"unaveraged/{name}", *average.shape)
        if not history.restore(strip_prefix("history", state), step.steps, checkpoint.weights):
            say(
                f"note: {path} comes from a version of Gradspec that builds the metrics differently, "
                f"so the next training metrics leave out the steps up to {step.steps:,}"
            )
        return int(require_array(state, "log_length"))
    except EngineError as error:
        raise RunnerError(f"cannot resume from {path}: {error.message}") from error


class CheckpointWriter:
    """Writes a run's files. Creating it, just before training starts, writes the first checkpoint."""

    def __init__(
        self,
        folder: RunFolder,
        session: Session,
        learner: Learner,
        history: History,
        fingerprint: Fingerprint,
        log_length: int,
    ) -> None:
        self.folder, self._session, self._step, self._history = folder, session, learner.step, history
        self._position, self._fingerprint = learner.position, fingerprint
        self._best_step: int | None = -1  # that best.h5 is known to hold
        self.best_time = -float("inf")
        log_length = kept_length(folder.metrics, log_length)
        # A checkpoint comes first of all. It also shows that the disk has room, before any time is spent.
        self._write_last(log_length)
        atomic.write_text(folder.spec, session.spec.text)
        with atomic.writing(folder.summary):
            folder.summary.unlink(missing_ok=True)
        self.log = MetricsLog(folder.metrics, log_length)

    def _file(self) -> ModelFile:
        """Returns the model as it would be evaluated now: with the moving averages, if there are any."""
        weights, updated = self._session.weights(), [one.name for one, count in self._step.counts.items() if count]
        for name in [*updated, *self._session.model.collection.state]:
            # Two reductions, so that no array as large as the weights is made.
            if not (np.isfinite(weights[name].min()) and np.isfinite(weights[name].max())):
                raise Diverged(f"by step {self._step.steps}, the updates had made {name} infinite or NaN")
        return self._session.model_file(weights | self._step.averages(), self._position(self._step.steps))

    def _write_last(self, log_length: int) -> None:
        collection = self._session.model.collection
        training: dict[str, Value] = {
            **add_prefix("unaveraged", {name: collection[name].values for name in self._step.averages()}),
            **add_prefix("optimizer", self._step.state()),
            **add_prefix("history", self._history.state(self._step.steps)),
            **add_prefix("data/examples", self._fingerprint.examples),
            **add_prefix("data/sources", self._fingerprint.sources),
            "log_length": np.asarray(log_length),
        }
        replace(self._file(), training=training).write(self.folder.last)
        self.last_step, self.last_time = self._step.steps, time.monotonic()

    def save_last(self) -> None:
        if self.last_step != self._step.steps:
            self.log.sync()
            self._write_last(self.log.length)

    def save_best(self) -> None:
        """Brings best.h5 up to date. With nothing to validate on, the best weights are the latest."""
        best, validates = self._history.best, "valid" in self._fingerprint.examples
        without_best = None if validates else self._step.steps
        step = best.step if best else without_best
        if step == self._best_step:
            return
        if step is None:
            with atomic.writing(self.folder.best):
                self.folder.best.unlink(missing_ok=True)
        else:
            file = self._session.model_file(best.weights, self._position(step)) if best else self._file()
            file.write(self.folder.best)
        self._best_step, self.best_time = step, time.monotonic()


class NullWriter(CheckpointWriter):
    """Replaces the checkpoint writer on every rank but 0, and writes nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.log = folder, NullLog()
        self.last_step, self.last_time, self.best_time = 0, 0.0, 0.0

    def save_last(self) -> None:
        pass

    def save_best(self) -> None:
        pass
