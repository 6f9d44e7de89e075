"""Finding run folders, and reading what they hold without building their models."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from runner.errors import RunnerError
from runner.files.run_folder import RUNS, RunFolder
from runner.model.session import is_spec
from runner.options import Options
from specs.diagnostics import Faults
from specs.document import tree
from specs.document.reader import open_source, read_document
from specs.loading import run_name

SWEEP = "sweep"  # beside the numbered runs of a spec
SPLITS = ("train", "valid", "test")


def numbers_in(mapping: object) -> dict[str, float]:
    """Returns the finite numbers among a mapping's values."""
    pairs = mapping.items() if isinstance(mapping, dict) else ()
    return {key: float(x) for key, x in pairs if type(x) in (int, float) and abs(x) < 1e300 and math.isfinite(x)}


def _read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, which is empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise RunnerError(f"{path} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise RunnerError(f"{path} is damaged: it holds no JSON object")
    return found


def get_nested(value: Any, *keys: str) -> Any:
    """Returns the value under these keys of nested mappings, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@dataclass(frozen=True, eq=False)
class RunRecord:
    """What one run's folder holds, whether the run has finished or not."""

    folder: RunFolder
    settings: Mapping[str, Any]  # by `--set` key
    summary: Mapping[str, Any]
    provenance: Mapping[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "RunRecord":
        faults = Faults()
        with faults.reported():
            settings = tree.flattened(read_document(open_source(folder.spec), faults))
        return cls(folder, settings, _read_json(folder.summary), _read_json(folder.provenance))

    @property
    def state(self) -> Literal["finished", "pruned", "unfinished"]:
        if not self.summary:
            return "unfinished"
        return "pruned" if self.summary.get("pruned") else "finished"

    @property
    def seed(self) -> Any:
        return self.provenance.get("seed", self.settings.get("train.seed"))

    @property
    def select(self) -> tuple[str, str]:
        """The metric that picked the best weights, and its goal."""
        metric, goal = (get_nested(self.provenance, "select", key) for key in ("metric", "goal"))
        return (metric, goal) if isinstance(metric, str) and goal in ("min", "max") else ("loss", "min")

    @property
    def data(self) -> str:
        """The start of the hash of each split's examples or, since folds differ in those, of its files."""
        if "data.fold" in self.settings:
            files = [get_nested(self.provenance, "data", split, "files") or {} for split in SPLITS]
            return "/".join(str(digest)[:6] for one in files if isinstance(one, dict) for digest in one.values())
        hashes = (get_nested(self.provenance, "data", split, "examples") for split in SPLITS)
        return "/".join(str(one)[:6] for one in hashes if one)

    def metrics(self, split: str) -> dict[str, float]:
        return numbers_in(self.summary.get(split))

    @cached_property
    def curves(self) -> dict[tuple[str, str], dict[float, float]]:
        """(split, name) -> step -> value. A run that is in progress, or was killed, may end in half a line."""
        found: dict[tuple[str, str], dict[float, float]] = {}
        lines = self.folder.metrics.read_bytes().split(b"\n") if self.folder.metrics.exists() else []
        for number, text in enumerate(lines, 1):
            try:
                line = json.loads(text) if text.strip() else None
            except (ValueError, RecursionError):
                if number == len(lines):
                    break
                raise RunnerError(f"{self.folder.metrics}:{number}: the line is not JSON") from None
            values = numbers_in(line)
            if (step := values.pop("step", None)) is not None:
                values.pop("epoch", None)
                for name, value in values.items():
                    found.setdefault((str(get_nested(line, "split")), name), {})[step] = value
        return found


def _is_run(folder: RunFolder) -> bool:
    return folder.spec.is_file() and (folder.metrics.exists() or folder.summary.exists() or folder.last.exists())


def _natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def folders_under(path: Path) -> Iterator[RunFolder]:
    for parent, folders, _ in os.walk(path):
        folders[:] = sorted((name for name in folders if not name.startswith(".")), key=_natural_sort_key)
        if _is_run(folder := RunFolder(Path(parent))):
            yield folder


def find(arguments: Sequence[Path], options: Options) -> list[RunRecord]:
    """Finds the runs that RUN arguments name: a run folder, all those under a folder, or all those of a spec."""
    found: dict[Path, RunFolder] = {}
    empty = []
    for argument in arguments or [RUNS]:
        if not argument.exists():
            raise RunnerError(f"there is no folder or spec {argument}")
        path = RUNS / run_name(argument, options.overrides) if is_spec(argument) and argument.is_file() else argument
        if not (folders := list(folders_under(path))):
            empty.append(f"{argument} has no run in {path}" if path != argument else f"{path} holds no run")
        found |= {folder.path.resolve(): folder for folder in folders}
    if not found:  # a shell's glob may well match other things too
        raise RunnerError(f"{empty[0]}; name run folders, a folder that holds some, or a spec that has been trained")
    return [RunRecord.read(folder) for folder in found.values()]
