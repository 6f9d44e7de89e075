"""The commands that write or take one spec."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from runner.cli import params
from runner.cli.output import print_json, print_result, status_of
from runner.errors import FAILED


def init(
    spec: Annotated[Path | None, Argument(metavar="[SPEC]", help="Default: named for the data or template.")] = None,
    data: Annotated[Path | None, Option("--from", metavar="DATA", help="A data file to write a spec for.")] = None,
    target: Annotated[str | None, Option("--target", metavar="COLUMN", help="What to predict.")] = None,
    template: Annotated[
        str | None, Option("--template", metavar="NAME", help="table (the default), text or language-model.")
    ] = None,
    pretrained: Annotated[
        str | None, Option("--pretrained", metavar="NAME", help="A model to fine-tune: its hub name or folder.")
    ] = None,
    as_json: params.Json = False,
) -> None:
    """Write a first spec, from a data file or a template."""
    from runner.starter import init, opening_comment

    path = init(spec, template, data, target, pretrained)
    text = f"Wrote {path}. Read it, then run: runner train {shlex.quote(str(path))}"
    print_result(as_json, {"spec": str(path)}, "\n".join([*(opening_comment(path) if data else ()), text]))


def schema(as_json: Annotated[bool, Option("--json", hidden=True)] = False) -> None:
    """Print the JSON Schema of specs, for editors."""
    import runner.data  # noqa: F401  (registers the input types)
    from specs.loading.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def train(
    spec: params.SpecPath,
    out: Annotated[Path | None, Option("--out", metavar="DIR", help="The run's folder. Default: runs/NAME/N.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, or the spec's newest.")] = False,
    tensorboard: params.TensorBoard = False,
    mlflow: Annotated[bool, Option("--mlflow", help="Also log the run to MLflow.")] = False,
    overrides: params.Set = None,
    device: params.Device = "auto",
    threads: params.Threads = None,
    plugins: params.Plugin = None,
    as_json: params.Json = False,
) -> int:
    """Train a spec's model into a run folder."""
    from runner.training import mpi, run
    from runner.training.callback import Callback
    from runner.training.checkpoint import load_for_training

    with mpi.init_process_group(params.make_options(overrides, plugins, device, threads)) as options:
        loaded = load_for_training(spec, out, resume, options)
        result = run.train(loaded, out, resume, options, Callback(tensorboard, mlflow))
        print(result.as_text(), file=sys.stderr if as_json else sys.stdout)
        if as_json:
            print_json(result.summary)
        return status_of(result.failure)


def check(
    spec: params.SpecPath,
    resolved: Annotated[bool, Option("--resolved", help="Print the spec after `extends` and `--set`.")] = False,
    draw: Annotated[Path | None, Option("--draw", metavar="FILE.svg", help="Draw the model's graph.")] = None,
    batch: Annotated[bool, Option("--batch", help="Read a batch; show its examples and each entry's values.")] = False,
    overrides: params.Set = None,
    device: params.IgnoredDevice = "cpu",
    threads: params.IgnoredThreads = None,
    plugins: params.Plugin = None,
    as_json: params.Json = False,
) -> None:
    """Validate a spec; print shapes and parameter counts."""
    from runner.commands.check import Report
    from runner.console import warn
    from runner.model.review import review

    options = params.make_options(overrides, plugins, "reference" if batch else device, threads)
    report = Report(options.load_spec(spec))
    warn(review(report.spec, report.model))
    if draw:
        report.draw(draw)
    found = report.as_json() | ({"resolved": report.spec.text} if resolved else {})
    text = report.spec.text.removesuffix("\n") if resolved else report.as_text()
    if batch:
        from runner.commands.first_batch import FirstBatch

        first = FirstBatch(report.spec, options)
        found, text = found | {"batch": first.as_json()}, f"{text}\n\n{first.as_text()}"
    print_result(as_json, found, text)


def gradcheck(
    spec: params.SpecPath,
    synthetic: params.Synthetic = False,
    start_from: Annotated[Path | None, Option("--from", metavar="MODEL", help="Check at these weights.")] = None,
    overrides: params.Set = None,
    device: params.Device = "auto",
    threads: params.Threads = None,
    plugins: params.Plugin = None,
    as_json: params.Json = False,
) -> int:
    """Compare a spec's gradients with finite differences."""
    from runner.commands.gradcheck import gradcheck

    options = params.make_options(overrides, plugins, device, threads)
    return 0 if gradcheck(spec, synthetic, start_from, as_json, options) else FAILED


def profile(
    spec: params.SpecPath,
    steps: Annotated[int, Option("--steps", metavar="N", min=1, help="How many steps to time.")] = 20,
    synthetic: params.Synthetic = False,
    overrides: params.Set = None,
    device: params.Device = "cpu",
    threads: params.Threads = None,
    plugins: params.Plugin = None,
    as_json: params.Json = False,
) -> None:
    """Show a training step's time and memory for each graph entry."""
    from runner.commands.profile import profile

    found = profile(spec, steps, synthetic, params.make_options(overrides, plugins, device, threads))
    print_result(as_json, found.as_json(), found.as_text())
