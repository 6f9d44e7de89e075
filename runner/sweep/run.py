"""`sweep`: starts or joins a sweep, works on it, and summarises its results."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

import specs
from engine import backends
from engine.backends.cpu import processors
from runner import data
from runner.console import format_number, say, warn
from runner.errors import RunnerError
from runner.files.run_folder import RUNS
from runner.model.fingerprint import Fingerprint
from runner.model.session import load_data
from runner.options import Options
from runner.report.comparison import Comparison
from runner.report.runs import SWEEP, RunRecord, folders_under
from runner.sweep import storage
from runner.sweep.jobs import Job
from runner.sweep.messages import JobConfig
from runner.sweep.search import Search, mean_value
from runner.sweep.worker import Scheduler, Worker, describe_point
from runner.training import changes
from runner.training.callback import Callback
from specs import Spec
from specs.diagnostics import Faults
from specs.document import merge
from specs.loading.trials import check_sweep, trial_spec
from specs.settings.sweep import SweepSettings
from specs.settings.training import Goal

_MAY_CHANGE = r"name|train\.checkpoint_every"  # what workers may differ in
_VERSION = 2  # of what the storage holds; each version only adds to the one before


@dataclass(frozen=True)
class SweepResult:
    folder: Path
    snapshot: storage.Snapshot  # of all workers
    metric: str
    goal: Goal
    comparison: Comparison | None  # of the runs in this folder

    def _best(self) -> dict[str, Any] | None:
        trials, by_loss = self.snapshot.trials().items(), self.snapshot.ranks_by_loss
        values = {trial: value for trial, runs in trials if (value := mean_value(runs, by_loss)) is not None}
        if not values:
            return None
        trial = (min if self.goal == "min" else max)(values, key=values.__getitem__)
        return {"trial": trial, "settings": dict(self.snapshot.points[trial]), "value": values[trial]}

    def as_json(self) -> dict[str, Any]:
        outcomes = self.snapshot.outcomes()
        states = [one.state for one in outcomes.values()]
        return {
            "sweep": str(self.folder),
            "finished": states.count(TrialState.COMPLETE),
            "pruned": states.count(TrialState.PRUNED),
            "failed": [
                {"run": str(self.folder / str(run)), "settings": one.params, "error": one.user_attrs.get("error", "")}
                for run, one in outcomes.items()
                if one.state == TrialState.FAIL
            ],
            "best": self._best(),
            **(self.comparison.as_json() if self.comparison else {"ranked_by": None, "rows": []}),
        }

    def as_text(self) -> str:
        found = self.as_json()
        lines = [f"{found['finished']} runs finished"]
        if found["pruned"]:
            lines[0] += f", {found['pruned']} were pruned"
        if failed := found["failed"]:
            lines[0] += f", and {len(failed)} failed; --retry runs those again"
            lines += [f"  {Path(one['run']).name}  {one['error'].partition(chr(10))[0]}" for one in failed]
        if best := found["best"]:
            value = f"mean {self.metric} {format_number(best['value'])}"
            lines.append(f"Best: trial {best['trial']}, with {value}  {describe_point(best['settings'])}".rstrip())
        return "\n" + "\n\n".join([*([self.comparison.as_text()] if self.comparison else []), "\n".join(lines)])


def _settings(spec: Spec, options: Options) -> SweepSettings:
    if spec.sweep is None:
        hint = "add one, such as `sweep: {space: {train.lr: [0.001, 0.01]}, seeds: 3}`"
        raise spec.error(("sweep",), "the spec has no `sweep` section", hint)
    for override in options.overrides:
        keys = merge.setting_of(override, Faults()).keys
        if (key := merge.key_text(keys)) in spec.sweep.space:
            hint = f"to try one value, use --set 'sweep.space.{key}=[VALUE]'"
            raise keys[-1].span.error(f"`{key}` is swept, so setting it would change nothing", hint)
    return spec.sweep


def _definition(spec: Spec, sweep: SweepSettings, first: Spec) -> dict[str, Any]:
    """Returns what all workers must agree on. Reading the data here reports its errors once, and fills the cache."""
    dataset = load_data(data.Encoders(first), specs.lower(first))
    warn(dataset.warnings)
    search: dict[str, Any] = {"sweep.method": sweep.method, "sweep.space": ", ".join(sweep.space)}
    search |= {"sweep.folds": sweep.folds} if sweep.folds else {}
    for key, one in sweep.space.items():
        ends = one.range and {"low": one.range.low, "high": one.range.high, "log": one.range.log}
        search[f"sweep.space.{key}"] = json.dumps(ends or one.choices_or_bounds, ensure_ascii=False)
    return {"version": _VERSION, "spec": spec.text, "search": search, "data": Fingerprint.of(dataset)._asdict()}


def _check_same(before: Mapping[str, Any], now: Mapping[str, Any], options: Options, where: str, remedy: str) -> None:
    def settings(definition: Mapping[str, Any]) -> dict[str, Any]:
        spec = specs.loads(definition["spec"], (), options.operators, source=f"the spec in {where}")
        return changes.comparable_settings(spec, _MAY_CHANGE) | dict(definition["search"])

    if before.get("version") not in range(1, _VERSION + 1):
        raise RunnerError(
            f"{where} was begun by another program, or by a newer Gradspec; upgrade, or start a new sweep with {remedy}"
        )
    found = changes.diff_settings(settings(before), settings(now))
    found += changes.diff_data(Fingerprint(**before["data"]), Fingerprint(**now["data"]))
    problem = f"{where} holds a sweep that was begun with other settings"
    changes.raise_if_changed(problem, found, f"a new sweep with {remedy}")


def _job_configs(options: Options, jobs: int, tensorboard: bool) -> list[JobConfig]:
    """Gives each job the same number of threads, so that a run's rounding does not depend on its job."""
    threads = options.threads or max(processors() // jobs, 1)
    gpus = backends.gpu_count() if jobs > 1 and options.device in ("auto", "cuda") else 0
    plugins = [one for one in options.plugins if isinstance(one, Path)]
    return [
        JobConfig(plugins, f"cuda:{job % gpus}" if gpus else options.device, threads, tensorboard)
        for job in range(jobs)
    ]


def sweep(
    path: Path, out: Path | None, url: str | None, jobs: int, retry: bool, tensorboard: bool, options: Options
) -> SweepResult:
    spec = options.load_spec(path)
    settings = _settings(spec, options)
    first = trial_spec(spec, check_sweep(spec))
    goal, seeds = specs.lower(first).goal, settings.seed_list(spec.train.seed)
    repeats, folds = settings.repeats(spec.train.seed), f"folds {settings.folds}, " if settings.folds else ""
    Callback(tensorboard)  # its extra may be missing
    definition = _definition(spec, settings, first)
    if settings.folds and spec.data.valid and spec.data.valid.fraction is None:
        say("warning: the folds are cut from `train`, so the spec's own `valid` is not used")
    if first.data.valid is None:
        say("warning: the spec has no `valid` split, so trials are ranked by their training metrics")

    folder, search = out or RUNS / spec.name / SWEEP, Search(settings, goal, spec.train.seed)
    with storage.open_store(folder, url, spec.name, goal) as store, ExitStack() as stack:
        where = (f"the study `{spec.name}`", "--set name=NAME") if url else (str(folder), "--out DIR")
        _check_same(store.definition(definition), definition, options, *where)
        scheduler = Scheduler(settings, repeats, store, search, retry)
        configs = _job_configs(options, min(jobs, settings.trial_count * len(repeats)), tensorboard)
        say(
            f"Sweeping {spec.name} into {folder} ({settings.method}): trials {settings.trial_count}, "
            f"seeds {len(seeds)}, {folds}jobs {len(configs)}, threads a job {configs[0].threads}; "
            f"{scheduler.progress().strip()} runs are done"
        )
        worker = Worker(spec, folder, store, search, scheduler)
        worker.run([stack.enter_context(closing(Job(one))) for one in configs])
        snapshot = store.read()
    runs = [RunRecord.read(one) for one in folders_under(folder)]
    metric = spec.train.select.metric
    if snapshot.ranks_by_loss:
        say(f"warning: `{metric}` has no value in any run, so weights were selected and trials are ranked by the loss")
        metric, goal = "loss", "min"
    return SweepResult(folder, snapshot, metric, goal, Comparison(runs) if runs else None)
