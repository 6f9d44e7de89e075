"""`train`: sets up a new or resumed run, runs the training loop, and writes the summary."""

import time
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import specs
from engine.core import sizes
from engine.core.errors import EngineError
from engine.training.step import Step
from runner import data
from runner.console import format_duration, format_metrics, say, warn
from runner.data.negatives import review_negatives
from runner.data.places import naming_largest_ids
from runner.errors import RunnerError
from runner.files import atomic, run_folder
from runner.files.model import ModelFile, arrays
from runner.files.names import check_names, variables
from runner.files.run_folder import RunFolder
from runner.inference.baseline import review_baseline
from runner.inference.evaluate import MetricValues
from runner.inference.generate import Generator, Query
from runner.inference.language_models import RunningText
from runner.model import memory
from runner.model.fingerprint import Fingerprint
from runner.model.review import review
from runner.model.session import Session, check_operators, saved_encoders, saved_spec
from runner.model.warm_start import load_warm_data, warm_start
from runner.options import Options
from runner.training import checkpoint, provenance
from runner.training.callback import Callback
from runner.training.history import History
from runner.training.learner import Learner
from runner.training.loop import Loop
from specs import Spec, SpecError


@dataclass(frozen=True)
class TrainResult:
    folder: RunFolder
    summary: dict[str, Any]
    session: Session  # with the best weights
    failure: str | None = None  # says which final loss is not finite; the model is saved all the same

    def as_text(self) -> str:
        """Formats the metrics, a sample if it is a language model, and the model's path."""
        splits = [split for split in ("train", "valid", "test") if split in self.summary]
        parts = ["\n".join(f"{split:5}  {format_metrics(self.summary[split])}" for split in splits)]
        if (best := self.summary["best_step"]) != self.summary["steps"]:
            parts[0] += f"\nThe best weights are from step {best:,}. Only the train metrics are from the end."
        if RunningText.of(self.session):
            with suppress(RunnerError, EngineError):  # a failure to sample does not fail the run
                parts.append(f"A sample:\n{Generator(self.session)(Query(temperature=0.7)).strip()}")
        return "\n" + "\n\n".join([*parts, f"The model is in {self.folder.best}"])


def _check_trainable(spec: Spec, step: Step) -> None:
    if not step.settings:
        raise spec.error(("loss",), "there is nothing to train: the loss depends on no parameter that is not frozen")
    for parameter, own in step.settings.items():
        if (shrink := own.decay.shrink(own.lr)) >= 1:  # a warm-up would hide this until well into the run
            message = f"weight decay would wipe out {parameter.name} at every step: lr × rate is {shrink:g}"
            raise spec.error(("train", "weight_decay"), message, "keep the product below 1")


class _Setup:
    """Loads the data and builds the model and optimizer. It writes nothing, so an error here changes no file."""

    def __init__(self, spec: Spec, options: Options, last: Path | None) -> None:
        group = options.process_group
        saved = group.broadcast(ModelFile.read(last, training=True) if last and group.rank == 0 else None)
        if last and saved:
            if not saved.training:
                raise RunnerError(f"cannot resume from {last}: it is a model file, but not a checkpoint")
            checkpoint.check_same_spec(last, saved_spec(saved, last, options), spec)
            check_operators(saved, last, spec)
            encoders = saved_encoders(saved, last, spec)
            model = specs.lower(spec, encoders.facts(), encoders.teachers.types)  # needs no pretrained model's files
        else:
            encoders, model = data.Encoders(spec), specs.lower(spec)  # errors in the graph come before the data's
            warn([*model.warnings, *review(spec, model)])
        self.dataset = load_warm_data(encoders, model, options)
        self.fingerprint = Fingerprint.of(self.dataset)
        if last and saved:
            checkpoint.check_same_data(last, saved, self.fingerprint)
        checkpoint.check_ranks_agree(group, spec, self.fingerprint)
        warn(self.dataset.warnings)

        with naming_largest_ids(self.dataset.encoders, self.dataset.splits["train"]):
            self.session = Session.build(spec, self.dataset.encoders, options)
        self.session.held_out = self.fingerprint.held_out(spec)
        warn([one for one in self.session.model.warnings if one not in model.warnings])  # those that need the data
        for name, split in self.dataset.splits.items():
            warn(() if name == "train" else review_negatives(self.session.model, split, f"`{name}`"))
        check_names(self.session.model.collection)
        self.history = History(self.session)
        self.learner = Learner(self.session, self.dataset, watch=self.history.period.watch)
        step = self.learner.step
        _check_trainable(spec, step)
        freed = sum(x.nbytes for x in (saved.weights | arrays(saved.training)).values()) if saved else 0
        memory.require_training(step, spec.data.valid is not None, freed)
        self.log_length = checkpoint.restore(last, saved, self.learner, self.history) if last and saved else 0
        if step.steps > (total := self.learner.total_steps):
            raise RunnerError(f"cannot resume from {last}: it is at step {step.steps}, but the spec ends at {total}")
        if not saved:
            warm_start(self.session, options)
        self.session.weights()  # initialisers may fail
        if group.size > 1 and not saved:
            for variable in variables(self.session.model.collection).values():
                variable.assign(group.broadcast(variable.numpy()))  # another machine's LAPACK may round differently
        self.parameters = sum(sizes.product(one.shape) for one in self.session.model.collection.values())


def train(
    source: Path | Spec, out: Path | None, resume: bool, options: Options, callback: Callback | None = None
) -> TrainResult:
    spec = source if isinstance(source, Spec) else options.load_spec(source)
    group = options.process_group
    found = None if group.rank else run_folder.find(spec.name, out, resume)
    # A checkpoint is read under the lock; a new folder is made only once the spec and data have proved good.
    found, resumes = group.broadcast((found, found is not None and found.last.exists()))
    setup = None if resumes else _Setup(spec, options, None)
    with nullcontext(RunFolder(Path())) if group.rank else run_folder.claim(spec.name, found, resumes) as claimed:
        folder = group.broadcast(claimed)
        if resume and not resumes:
            say(f"{folder.path} holds no checkpoint, so the run starts from the beginning")
        setup = setup or _Setup(spec, options, folder.last)
        try:
            return _run(setup, folder, callback if callback and group.rank == 0 else Callback())
        except (EngineError, SpecError, RunnerError, MemoryError):
            if not (resumes or setup.learner.step.steps or group.rank):
                folder.discard()  # it failed at its first step, so there is nothing to keep
            raise


def _run(setup: _Setup, folder: RunFolder, callback: Callback) -> TrainResult:
    session, learner, history, step = setup.session, setup.learner, setup.history, setup.learner.step
    group = session.process_group
    writer: checkpoint.CheckpointWriter = checkpoint.NullWriter(folder)
    if group.rank == 0:
        writer = checkpoint.CheckpointWriter(folder, session, learner, history, setup.fingerprint, setup.log_length)
        provenance.record(folder, session, setup.fingerprint.examples, step.steps)
    ranks = f", in {group.size} processes" if group.size > 1 else ""
    resumed = f", from step {step.steps:,}" if step.steps else ""
    say(
        f"Training {session.spec.name} into {folder.path}: {setup.parameters:,} parameters, "
        f"{learner.total_steps:,} steps on {session.backend.name}{ranks}{resumed}"
    )
    start = time.monotonic()
    with closing(writer.log), callback.attached(folder, session.spec):
        loop = Loop(session, setup.dataset, learner, history, writer, callback)
        return _finished(setup, folder, loop, loop.run(), start)


def _finished(
    setup: _Setup, folder: RunFolder, loop: Loop, metrics: dict[str, MetricValues], start: float
) -> TrainResult:
    """Says how the run ended, and writes its summary."""
    session, learner, history, step = setup.session, setup.learner, setup.history, setup.learner.step
    group = session.process_group
    early = step.steps < learner.total_steps
    if loop.is_pruned:
        say("Pruned: the sweep's other trials did better")
    elif early:
        metric = "loss" if history.follows_loss else session.spec.train.select.metric
        say(f"Stopped early: {metric} made no gain in {history.bad_evaluations} evaluations")
    say(f"Finished at step {step.steps:,}, in {format_duration(time.monotonic() - start)}")
    split = next((name for name in ("valid", "test") if name in metrics), None)
    if split and group.rank == 0 and not loop.is_pruned:
        warn(review_baseline(session, setup.dataset.splits[split], metrics[split], f"`{split}`"))
    summary = {
        "run": str(folder.path),
        "name": session.spec.name,
        "parameters": setup.parameters,
        "steps": step.steps,
        "best_step": history.best.step if history.best else step.steps,
        "stopped_early": early,
        **({"pruned": True} if loop.is_pruned else {}),
        **metrics,
    }
    if group.rank == 0:
        atomic.write_text(folder.summary, run_folder.to_json(summary, indent=2) + "\n")
    return TrainResult(folder, summary, session, loop.failure)
