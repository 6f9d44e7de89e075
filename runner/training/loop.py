"""The training loop."""

import math
import time
from collections.abc import Iterable, Sequence
from itertools import islice

from engine.core.errors import BadValue
from runner.console import warn
from runner.data import Batch, Dataset
from runner.data.places import naming_records, of_split
from runner.errors import Diverged, Interrupted
from runner.files.names import variables
from runner.inference.divergence import find_first_nonfinite
from runner.inference.evaluate import Evaluator, MetricValues
from runner.model.session import Session
from runner.training.callback import Callback
from runner.training.checkpoint import CheckpointWriter
from runner.training.history import Best, History
from runner.training.learner import Learner
from runner.training.progress import ProgressDisplay
from runner.training.signals import deferred_signals
from specs import Diagnostic, SpecError
from specs.settings.data import TextData

_LOG_STEPS = 100  # the most updates between two lines of metrics.jsonl
_REVIEWED_BATCHES = 64  # of `train`, whose scores are looked at if nothing is held out
_LOG_KEYS = {"step", "epoch", "split", "lr", "gradient_norm", "clipped"}  # which no metric may replace
_MIN_SAVE_SECONDS, _MAX_SAVE_SECONDS = 1.0, 600.0  # between two saves


class _DivergedWithHint(Diverged):
    """A divergence whose cause comes with a hint, so it needs no general advice."""


class Loop:
    def __init__(
        self,
        session: Session,
        dataset: Dataset,
        learner: Learner,
        history: History,
        writer: CheckpointWriter,
        callback: Callback,
    ) -> None:
        self.callback, self.is_pruned = callback, False
        self.failure: str | None = None  # why the final figures cannot be trusted
        self._has_warned = False
        self._empty: dict[str, Sequence[str]] = {}  # by split: the figures in which no row of it counts
        self.session, self.learner, self.history, self.writer = session, learner, history, writer
        self.settings, self.step = session.spec.train, learner.step
        self.evaluator = Evaluator(session)
        self._held_out = {name: x.evaluation(self.settings) for name, x in dataset.splits.items() if name != "train"}
        self._train_split = dataset.splits["train"]
        self._evaluate_every = self.settings.evaluate_every or learner.steps_per_epoch
        self._base_lr = self.settings.base_lr
        self._in_tokens = isinstance(session.spec.data, TextData)
        unit = "tokens" if self._in_tokens else "examples"
        self.display = ProgressDisplay(self.step.steps, learner.total_steps, learner.steps_per_epoch, unit)

    @property
    def out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.history.bad_evaluations >= self.settings.patience

    def run(self) -> dict[str, MetricValues]:
        """Trains to the end, leaves the best weights in the model, and returns the metrics of each split."""
        with self.display:
            try:
                with naming_records(of_split(self.session.encoders, "train")):
                    self._train()
                return self._finish()
            except (SpecError, BadValue):
                if self.history.best:
                    self.writer.save_best()
                raise
            except Diverged as error:
                if self.history.best:
                    self.writer.save_best()
                message = (
                    f"training diverged: {error}\n"
                    f"The last checkpoint, {self.writer.folder.last}, is from step {self.writer.last_step} and is good."
                )
                if not isinstance(error, _DivergedWithHint):
                    message += "\nA lower train.lr, a warmup or train.clip often helps."
                raise Diverged(message) from None

    def _train(self) -> None:
        learner, history, writer = self.learner, self.history, self.writer
        with deferred_signals() as signals:
            for batches in learner.remaining():
                if self.session.process_group.concatenate(signals) or self.out_of_patience or self.is_pruned:
                    break
                result = learner.update(batches, history.scores)
                if not result.applied:
                    raise self._divergence(result.loss, batches)

                step = self.step.steps
                if (step - 1) % self._evaluate_every == 0:
                    history.period.reset()
                shards = learner.all_shards(batches)
                history.period.add(result, shards)
                history.recent.add(result, shards)
                items = sum(batch.tokens if self._in_tokens else batch.examples for batch in batches)
                self.display.advance(step, result.loss, items)

                ends_epoch, evaluates = step % learner.steps_per_epoch == 0, step % self._evaluate_every == 0
                if step == 1 or step % _LOG_STEPS == 0 or ends_epoch or evaluates:
                    self._log_training()
                if evaluates:
                    self._evaluate()
                    is_last = step == learner.total_steps or self.out_of_patience
                    values = [-x for x in history.selected] if self.session.model.goal == "max" else history.selected
                    self.is_pruned = self.callback.should_prune(values, is_last)
                if self._checkpoint_is_due(ends_epoch):
                    writer.save_last()
                    writer.save_best()
                elif history.best and time.monotonic() - writer.best_time >= _MIN_SAVE_SECONDS:
                    writer.save_best()
            writer.save_last()
            if stop := self.session.process_group.concatenate(signals):
                writer.save_best()
                self.session.process_group.all_gather(None)  # no rank leaves before the files are written
                message = f"stopped, and saved at step {self.step.steps} in {writer.folder.path}; go on with --resume"
                raise Interrupted(message, stop[0])

    def _finish(self) -> dict[str, MetricValues]:
        # This is after the last checkpoint, so a run that is later made longer equals one that never stopped here.
        if self.history.recent.updates:
            self._log_training()
        if self.step.steps % self._evaluate_every:
            self._evaluate()
        self.writer.save_best()
        doubts = self.evaluator.review_scores()  # only now, since a model's first logits may well lie in 0..1
        found = {"train": self._training_figures()}
        if best := self.history.best:
            found["valid"] = best.metrics
        own = variables(self.session.model.collection)
        for name, values in (best.weights if best else self.step.averages()).items():
            own[name].assign(values)
        self.session.position = self.learner.position(best.step if best else self.step.steps)
        if "test" in self._held_out:
            found["test"] = self._measure("test", self._held_out["test"])
            self._note_empty("test")
            self.failure = self.evaluator.failure("test", found["test"], self._held_out["test"])
            doubts = doubts or self.evaluator.review_scores()
        elif not self._held_out and self.evaluator.ranges:
            self._measure("train", islice(self._train_split.evaluation(self.settings), _REVIEWED_BATCHES))
            doubts = self.evaluator.review_scores()
        warn(doubts)
        return found

    def _checkpoint_is_due(self, ends_epoch: bool) -> bool:
        waited, every = time.monotonic() - self.writer.last_time, self.settings.checkpoint_every
        planned = self.step.steps % every == 0 if every else ends_epoch and waited >= _MIN_SAVE_SECONDS
        return planned or waited >= _MAX_SAVE_SECONDS

    def _log(self, split: str, metrics: MetricValues, **rates: float) -> None:
        step = self.step.steps
        metrics = {f"metrics/{name}" if name in _LOG_KEYS else name: value for name, value in metrics.items()}
        epoch = -(-step // self.learner.steps_per_epoch)
        self.writer.log.write(record := {"step": step, "epoch": epoch, "split": split, **metrics, **rates})
        self.callback.on_log(record)

    def _log_training(self) -> None:
        recent = self.history.recent
        lr = self._base_lr * self.learner.lr_factor(self.step.steps - 1, self.history.scores)
        self._log("train", recent.metrics(), lr=lr, **recent.gradient_stats())
        recent.reset()

    def _measure(self, split: str, batches: Iterable[Batch]) -> MetricValues:
        with naming_records(of_split(self.session.encoders, split)):
            return self.evaluator(batches, lambda: self.display.refresh(f"evaluating on {split}"))

    def _note_empty(self, split: str) -> None:
        """Records the figures that the latest measurement found empty, and warns of those that are news."""
        if not set(self.evaluator.empty) <= {name for own in self._empty.values() for name in own}:
            warn(self.evaluator.review_counts(f"`{split}`"))
        self._empty[split] = self.evaluator.empty

    def _training_figures(self) -> MetricValues:
        """The running figures. The first that is 0 or NaN has the targets of the whole split counted, for a warning."""
        found, graph = self.history.period.metrics(), self.session.model.evaluation
        blank = [name for name, value in found.items() if name in graph.counts and (value == 0 or math.isnan(value))]
        if blank and "train" not in self._empty:
            self._measure("train", self._train_split.evaluation(self.settings))
            self.evaluator.empty = [name for name in self.evaluator.empty if name in blank]
            self._note_empty("train")
        return found

    def _evaluate(self) -> None:
        """With no validation split, the plateau schedule and patience follow the training metrics."""
        train = self._training_figures()
        if "valid" in self._held_out:
            with self.step.averaged():
                self._validate(train)
        else:
            self._score("train", train, train)
            self.display.report(train, None, best=False)

    def _score(self, split: str, found: MetricValues, train: MetricValues) -> bool:
        """A figure in which no row counts has no value. If the loss is one, the training loss stands in for it."""
        metric, empty = self.settings.select.metric, self._empty.get(split, ())
        found = found | dict.fromkeys(empty, math.nan) | ({"loss": train["loss"]} if "loss" in empty else {})
        improved = self.history.score(found)
        if self.history.follows_loss and not self._has_warned and metric not in empty:
            self._has_warned = True
            message = f"`{metric}` is {found[metric]} on `{split}`, so the loss selects until it has a value"
            hint = "select by another metric, or give the split the examples that this one needs"
            warn([self.session.spec.diagnostic(("train", "select"), message, hint)])
        return improved

    def _validate(self, train: MetricValues) -> None:
        position = self.session.position = self.learner.position(self.step.steps)
        valid = self._measure("valid", self._held_out["valid"])
        if not math.isfinite(valid["loss"]):
            feeds = ({**batch.feeds, **position.feeds} for batch in self._held_out["valid"])
            cause = find_first_nonfinite(self.session.model.evaluation, feeds, {})
            raise _diverged(f"after step {self.step.steps} the validation loss is {valid['loss']}", cause)
        self._note_empty("valid")
        self._log("valid", valid)
        if improved := self._score("valid", valid, train):
            self.history.best = None  # frees the old copy before the new one is made
            self.history.best = Best(self.step.steps, valid, self.session.weights(copy=True))
        self.display.report(train, valid, improved)

    def _divergence(self, loss: float, batches: Sequence[Batch]) -> Diverged:
        step, epoch = self.step, self.learner.epoch
        feeds = [{**batch.feeds, **self.learner.position(step.steps).feeds} for batch in batches]
        trained = [parameter for parameter, own in step.settings.items() if epoch >= own.frozen_epochs]
        what = "the gradient is not finite" if math.isfinite(loss) else f"the loss is {loss}"
        cause = find_first_nonfinite(self.session.model.training, feeds, step.carried, trained)
        return _diverged(f"at step {step.steps + 1} {what}, so nothing was updated", cause)


def _diverged(what: str, cause: Diagnostic | None) -> Diverged:
    kind = _DivergedWithHint if cause and cause.hint else Diverged
    return kind(what if cause is None else f"{what}\n{cause.render('note')}")
