"""`Session`, and finding and loading the model that a command's MODEL argument names."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import specs
from engine.backends.base import Backend
from engine.backends.process_group import SINGLE_PROCESS, ProcessGroup
from engine.core import registry
from engine.core.parameters import Lookup
from engine.core.tensor import Array, Tensor
from runner import data
from runner.console import say
from runner.distillation import open_teachers
from runner.errors import RunnerError
from runner.files.model import ModelFile, Position, assign
from runner.files.names import variables
from runner.files.run_folder import RUNS, RunFolder, runs_of
from runner.options import Options
from specs import Model, Spec
from specs.loading import run_name

_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


class ForwardProgram(Protocol):
    @property
    def inputs(self) -> Collection[str]:
        """The feeds that it reads."""

    def __call__(self, feeds: Mapping[str, Any]) -> list[Array]: ...


@dataclass
class Session:
    """A model that is ready to run: its spec, input encoders, lowered graphs with their weights, and back end."""

    spec: Spec
    encoders: data.Encoders
    model: Model
    backend: Backend
    position: Position = field(default_factory=Position)  # of the weights that the model holds
    process_group: ProcessGroup = SINGLE_PROCESS
    held_out: Mapping[str, list[str]] = field(default_factory=dict)  # see `Fingerprint.held_out`

    @classmethod
    def build(cls, spec: Spec, encoders: data.Encoders, options: Options) -> "Session":
        """Builds a model with its initial values, none of them allocated yet."""
        backend = options.backend.with_precision(spec.train.precision if spec.dtype == "float32" else "full")
        model = specs.lower(spec, encoders.facts(), encoders.teachers.types)
        encoders.will_feed(model)
        for teacher in encoders.teachers.present:
            teacher.backend = options.backend
        return cls(spec, encoders, model, backend, process_group=options.process_group)

    @property
    def frozen(self) -> set[str]:
        return {name for name, own in self.model.settings.items() if own.frozen}

    def compile(self, values: Sequence[Tensor], inputs: Iterable[Tensor]) -> ForwardProgram:
        """Compiles values of the model's graph, whose `inputs` these are."""
        return self.backend.compile(values, inputs=inputs)

    def weights(self, *, copy: bool = False) -> dict[str, Array]:
        """Returns the weights, with lazy decay applied. Without `copy` they are valid only until the next update.

        Frozen weights never change, so they are never copied.
        """
        frozen = self.frozen
        return {
            name: one.numpy()
            if (copy and name not in frozen) or (isinstance(one, Lookup) and one.decay)
            else one.values
            for name, one in variables(self.model.collection).items()
        }

    @cached_property
    def _inputs(self) -> Mapping[str, Array | list[str]]:
        return self.encoders.state()

    def model_file(self, weights: Mapping[str, Array] | None = None, position: Position | None = None) -> ModelFile:
        """Returns the contents of a model file, with the current weights unless others are given."""
        weights, collection = self.weights() if weights is None else weights, self.model.collection
        parameters, state = ({name: weights[name] for name in names} for names in (collection, collection.state))
        position = position or self.position
        return ModelFile(
            self.spec.text, parameters, self._inputs, state, position, {}, self.model.operators, self.held_out
        )


def load_data(
    encoders: data.Encoders,
    model: Model,
    splits: Sequence[str] | None = None,
    *,
    synthetic: bool = False,
    after_fit: Callable[[data.Dataset], None] | None = None,
) -> data.Dataset:
    """Loads data to train on, with the teachers and within the length limits that the lowered model needs."""
    encoders.will_feed(model)
    open_teachers(encoders, model, required=True)
    spec = encoders.spec
    return data.synthetic(spec, encoders) if synthetic else data.load(spec, encoders, splits, after_fit)


def is_spec(model: Path) -> bool:
    return model.suffix.lower() in _SPEC_SUFFIXES and not model.is_dir()


def find_model_file(model: Path, options: Options, last: bool = False) -> Path:
    """Resolves a MODEL argument: the file itself, a run folder's best weights, or a spec's newest run's."""
    if is_spec(model):
        name = run_name(model, options.overrides)
        folders = runs_of(name)
        absent = f"{model} has no run in {RUNS / name}; train it first, or name a run folder or a model file"
    elif model.is_dir():
        folders = [RunFolder(model)]
        absent = f"{model} is not a run folder: it holds no {'' if last else 'best.h5 or '}last.h5"
    else:
        return model
    for folder in folders:
        if found := folder.model_file(last):
            if not folder.summary.exists():
                say(f"warning: the run in {folder.path} has not finished; using its {found.name}")
            return found
    raise RunnerError(absent)


def saved_spec(file: ModelFile, path: Path, options: Options, overrides: Sequence[str] = ()) -> Spec:
    return specs.loads(file.spec, overrides, options.operators, source=f"{path}/spec")


def saved_encoders(file: ModelFile, path: Path, spec: Spec) -> data.Encoders:
    try:
        return data.Encoders.restore(spec, file.inputs)
    except RunnerError as error:
        raise RunnerError(f"cannot use {path}: {error}") from error


def check_operators(file: ModelFile, path: Path, spec: Spec) -> None:
    """A plugin may take the name of a built-in, so a spec alone does not say which one a model was trained with."""
    if missing := [name for name in file.operators if name not in spec.plugins]:
        names = ", ".join(f"`{name}`" for name in missing)
        noun = "operators" if len(missing) > 1 else "operator"
        raise RunnerError(f"{path} calls the custom {noun} {names}; give the plugin with --plugin FILE")
    builtins = {*registry.functions, *registry.layers, "repeat"}
    if (new := builtins & set(spec.plugins) - set(file.operators)) and (used := new & set(specs.lower(spec).operators)):
        raise RunnerError(f"{path} calls the built-in `{min(used)}`, which a plugin would replace; rename the plugin's")


def rebuild(file: ModelFile, path: Path, options: Options) -> Session:
    """Builds the model that a file describes, with its initial values in place of the saved weights."""
    spec = saved_spec(file, path, options, options.overrides)
    check_operators(file, path, spec)
    return Session.build(spec, saved_encoders(file, path, spec), options)


def restored(read: Callable[[], ModelFile], path: Path, options: Options) -> Session:
    """Builds a saved model. The file is read here, so that each array can be freed once the model has its copy."""
    file = read()
    weights, file = file.weights, replace(file, parameters={}, state={})
    session = rebuild(file, path, options)
    assign(session.model.collection, weights, path)
    session.position, session.held_out = file.position, file.held_out
    return session


def load_model(model: Path, options: Options, last: bool = False) -> Session:
    path = find_model_file(model, options, last)
    return restored(lambda: ModelFile.read(path), path, options)
