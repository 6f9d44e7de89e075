"""From a spec to a model: both modes are lowered, and what ties the sections together is checked."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.core import graph, sizes
from engine.core.errors import EngineError, Origin, ShapeError, located
from engine.core.scope import Place, current_trace, tracing
from engine.core.tensor import Tensor
from engine.decoding.decode import decodings
from engine.ops.leaves import as_tensor
from engine.ops.pointwise import as_float
from engine.ops.shape import reshape
from specs import limits
from specs.diagnostics import Diagnostic, Faults, LimitError, SpecError, at_origin, suggest
from specs.document import tree
from specs.expressions.names import Definition, Formula, Frame
from specs.expressions.values import FAILED
from specs.lowering.calls import Lowering
from specs.lowering.leaks import leaks
from specs.lowering.model import Graph, Model, Output
from specs.lowering.outputs import by_class, prediction
from specs.lowering.ownership import OwnedParameters
from specs.lowering.structure import OutputRule, Structure
from specs.lowering.teachers import TeacherOutputs, TeacherOutputType, teacher_feeds_of
from specs.settings.data import DataSettings, TextData, grouped_rows
from specs.settings.inputs import InputFacts, InputSettings, KnownInput, input_axes
from specs.settings.spec import Plugins, Spec
from specs.settings.training import Goal, TrainSettings, matches

_MAX_GUESSES = 32


@dataclass(frozen=True)
class Draft:
    """A spec's parts, of which any may be `FAILED`: the model is checked even when the settings have faults."""

    document: tree.Table
    dtype: str
    data: DataSettings
    inputs: Mapping[str, InputSettings]
    train: TrainSettings
    plugins: Plugins
    teacher_types: Mapping[str, TeacherOutputType] = field(default_factory=dict)
    configurations: dict[str, str] = field(default_factory=dict)


def _scalar(value: Any, what: str) -> Tensor:
    tensor = as_float(value)
    if any(size != 1 for size in tensor.shape):
        raise ShapeError(f"{what} must be one number, but has shape {sizes.describe(tensor.shape)}; use mean or sum")
    return reshape(tensor, []) if tensor.ndim else tensor


class _Assembler:
    def __init__(self, draft: Draft, inputs: Mapping[str, KnownInput], faults: Faults) -> None:
        self.draft, self.inputs, self.faults = draft, inputs, faults
        self.structure = Structure(draft.document, list(draft.plugins), faults)
        self.parameters = self.new_parameters()
        self.goals: dict[str, Goal | None] = {}
        has_data = any(one.facts is not None for one in inputs.values())
        self.teacher_outputs = TeacherOutputs(draft.teacher_types, must_know=has_data)
        self.operators: set[str] = set()
        self.warnings: dict[tuple[str, str], Diagnostic] = {}  # by place and message
        self.negatives_left_out: dict[str, Origin | None] = {}
        self.unused_blocks = dict.fromkeys(self.structure.blocks.values())

    def new_parameters(self) -> OwnedParameters:
        return OwnedParameters(0 if self.draft.train is FAILED else self.draft.train.seed, self.draft.dtype)

    def start(self, training: bool, teacher_outputs: TeacherOutputs) -> tuple[Lowering, list[Definition]]:
        draft, section = self.draft, self.draft.document.get("inputs")
        lowering = Lowering(self.structure, draft.plugins, training, self.faults, teacher_outputs, draft.configurations)
        lowering.root.is_partial |= not isinstance(section, tree.Table)
        for name in self.draft.inputs:
            if name in self.inputs:
                lowering.define_input(self.inputs[name])
            elif isinstance(section, tree.Table):
                lowering.root.define(name, Definition(name, section.key_span(name), "input", value=FAILED), self.faults)
        return lowering, lowering.define_body(self.structure.body, lowering.root)

    def graph(self, training: bool) -> Graph:
        with tracing(self.parameters, training=training) as trace:
            lowering, definitions = self.start(training, self.teacher_outputs)
            lowering.run_body(definitions, lowering.root)
            losses = {label: self.scalar(lowering, one, "the loss") for label, one in self.structure.losses.items()}
            criteria, terms = lowering.criteria, {label: x for label, x in losses.items() if x is not FAILED}
            pairs = criteria.follow_loss(list(terms.values()))
            metrics = {label: self.metric(lowering, label, one) for label, one in self.structure.metrics.items()}
            outputs = {label: self.output(lowering, label, one) for label, one in self.structure.outputs.items()}
            figures = {label: [x] for label, x in (terms | metrics).items() if x is not FAILED}
            figures["loss"] = list(terms.values())
            counts = {label: found for label, own in figures.items() if (found := criteria.counts_behind(own))}
            metrics = {label: self.in_file_units(lowering, x) for label, x in metrics.items()}
        criteria.vocabularies.resolve(lowering.nodes, self.faults, is_whole=not self.teacher_outputs.unknown)
        self.faults.add(*lowering.pretrained.misread_heads(criteria.vocabularies))
        if self.teacher_outputs.unknown:
            losses = {label: as_tensor(math.nan) if x is FAILED else x for label, x in losses.items()}
            metrics = {label: x for label, x in metrics.items() if x is not FAILED}
            outputs = {label: one for label, one in outputs.items() if one.value is not FAILED}
        elif not self.faults:
            self.parameters.check_owners(self.faults)
        if not training and not self.faults:  # a model may read its targets in training alone
            self.check_leaks(lowering, pairs, list(terms.values()), outputs)
        self.parameters.owned.clear()
        data = self.draft.data
        if data is not FAILED and not (isinstance(data, TextData) and data.order == "stream"):
            for span in lowering.carries:
                message = "`carry` needs batches that continue one another"
                self.faults.at(span, message, "under `data`, use `format: text` with `order: stream`")
        self.warnings |= {(one.place, one.message): one for one in lowering.warnings}
        self.negatives_left_out = criteria.negatives_left_out | self.negatives_left_out
        self.operators |= lowering.used_plugins
        self.unused_blocks = {block: None for block in self.unused_blocks if block not in lowering.used_blocks}
        inputs = lowering.inputs | lowering.companions
        scores = criteria.predicted, criteria.single_scores, criteria.cut_at_zero, frozenset(criteria.logits)
        calls = lowering.pretrained.calls, criteria.matches
        return Graph(trace, inputs, losses, metrics, outputs, lowering.entries, *scores, counts, *calls)

    def check_leaks(
        self,
        lowering: Lowering,
        pairs: Mapping[Tensor, tuple[Tensor, Tensor]],
        terms: Sequence[Tensor],
        outputs: Mapping[str, Output],
    ) -> None:
        """Outputs show what a loss written by hand predicts, though not which rows of a window."""
        if not (runs := grouped_rows(self.draft.data)):
            by_hand = set(graph.topological(terms, lambda x: () if x in pairs else x.operands))
            predicted = {one.value: lowering.inputs[one.predicts] for one in outputs.values() if one.predicts}
            pairs = {x: (x, target) for x, target in predicted.items() if target in by_hand} | dict(pairs)
        inputs = {x: lowering.sources[x] for x in lowering.inputs.values()}
        lowering.warnings += leaks(pairs, inputs, runs.window if runs else None)

    def check_unused_blocks(self) -> None:
        """Faults that do not depend on the arguments, such as unknown names, show without a call."""
        with tracing(self.new_parameters()), sizes.collecting_assumptions():
            lowering, _ = self.start(False, TeacherOutputs({}))
            for number, block in enumerate(self.unused_blocks):
                place = Place(path=f"{number}")
                lowering.block(block, dict.fromkeys(block.parameters, FAILED), place, None, lowering.top)

    def finish(self, lowering: Lowering, formula: Formula, what: str, action: Any) -> Any:
        if (value := lowering.operand(formula, lowering.root, what)) is FAILED:
            return FAILED
        return lowering.apply(formula.expression, Frame(lowering.root, formula.name), what, lambda: action(value))

    def scalar(self, lowering: Lowering, formula: Formula, what: str) -> Any:
        return self.finish(lowering, formula, what, lambda value: _scalar(value, what))

    def metric(self, lowering: Lowering, label: str, formula: Formula) -> Any:
        if label == "loss" or label in self.structure.losses:
            self.faults.at(formula.expression.span, f"a metric cannot be called `{label}`: that is the loss's label")
            return FAILED
        if (value := self.scalar(lowering, formula, "a metric")) is FAILED:
            return FAILED
        self.goals[label] = lowering.criteria.goals.get(value)
        return value

    def in_file_units(self, lowering: Lowering, metric: Any) -> Any:
        rescaled = lowering.criteria.in_file_units
        return graph.substitute([metric], rescaled)[0] if rescaled and metric is not FAILED else metric

    def output(self, lowering: Lowering, label: str, rule: OutputRule) -> Any:
        name = rule.target.text if rule.target else label
        if rule.target and name not in self.draft.inputs and not lowering.root.is_partial:
            self.faults.at(rule.target.span, f"there is no input `{name}`", suggest(name, self.draft.inputs))

        def checked(value: Any) -> Output:
            tensor = as_tensor(value)
            if self.teacher_outputs.found and not current_trace().training and teacher_feeds_of(tensor):
                raise EngineError("an output cannot come from `model`, since a model file predicts without any other")
            if (known := self.inputs.get(name)) is None:
                return Output(tensor, unanswered=lowering.criteria.unanswered(tensor))
            if rule.has_columns:
                return by_class(tensor, known, lowering.criteria)
            return prediction(tensor, known, lowering.criteria, in_runs=bool(grouped_rows(self.draft.data)))

        found = self.finish(lowering, rule.formula, "an output", checked)
        return Output(FAILED) if found is FAILED else found

    def goal(self, train: TrainSettings) -> Goal:
        metric, known = train.select.metric, ["loss", *self.structure.losses, *self.structure.metrics]
        if isinstance(data := self.draft.data, DataSettings):
            metric = data.without_source(metric)
            by_source = [f"{source}/{name}" for source in data.scored_sources("valid") for name in known]
        else:  # its sources' names are not known, and its own error says why
            metric, by_source = metric if metric in known else metric.split("/", 1)[-1], []
        span = tree.span_at(self.draft.document, ["train", "select", "metric"])
        goal = train.select.goal or self.goals.get(metric, "min")
        if metric not in known and isinstance(self.draft.document.get("metrics"), tree.Table | None):
            self.faults.at(span, f"there is no metric `{metric}` to select by", suggest(metric, [*known, *by_source]))
        elif goal is None:
            hint = f"write select: {{metric: {metric}, goal: max}}, or goal: min"
            self.faults.at(span, f"it is not known whether a higher or a lower `{metric}` is better", hint)
        return goal or "min"

    def with_training_metrics(self, training: Graph, train: TrainSettings) -> Graph:
        """The graph with only the metrics that are measured on training batches."""
        names, document, data = train.metrics, self.draft.document, self.draft.data
        for at, name in enumerate(names or ()):
            if name not in self.structure.metrics:
                span = tree.span_at(document, ["train", "metrics", at])
                self.faults.at(span, f"there is no metric `{name}`", suggest(name, self.structure.metrics))
        if names is None:
            names = tuple(name for name, x in training.metrics.items() if x is FAILED or not decodings([x]))
        selected = train.select.metric
        if selected in training.metrics and selected not in names and data is not FAILED and "valid" not in data.splits:
            message = f"`{selected}` cannot select: there is no `valid` split, and it is not measured in training"
            self.faults.at(tree.span_at(document, ["train", "select"]), message, "list it under train.metrics")
        return replace(training, metrics={name: x for name, x in training.metrics.items() if name in names})

    def check_groups(self, train: TrainSettings) -> None:
        for pattern in train.groups:
            if not any(matches(name, pattern) for name in self.parameters):
                span = tree.span_at(self.draft.document, ["train", "groups", pattern])
                self.faults.at(span, f"`{pattern}` matches no parameter", suggest(pattern, self.parameters))

    def model(self) -> Model | None:
        before = len(self.faults)
        with sizes.collecting_assumptions() as assumptions:
            training, evaluation = self.graph(training=True), self.graph(training=False)
        is_whole = len(self.faults) == before and len(self.inputs) == len(self.draft.inputs)
        if self.unused_blocks:
            self.check_unused_blocks()
        if (train := self.draft.train) is FAILED:
            return None
        goal, training = self.goal(train), self.with_training_metrics(training, train)
        if is_whole and not self.faults and not self.teacher_outputs.unknown:
            self.check_groups(train)
        undecided = [at_origin(origin, f"assumed until the data is read: {claim}") for claim, origin in assumptions]
        undecided += [
            x.diagnostic(f"not checked without {x.path}: all that uses its `{x.entry}`")
            for x in self.teacher_outputs.unknown
        ]
        unique = list({(one.place, one.message): one for one in undecided}.values())
        return Model(
            self.parameters,
            training,
            evaluation,
            train.settings(self.parameters),
            goal,
            unique,
            sorted(self.operators),
            self.teacher_outputs.found,
            bool(self.teacher_outputs.unknown),
            list(self.warnings.values()),
            self.negatives_left_out,
        )


def _guessed_inputs(draft: Draft, facts: Mapping[str, InputFacts] | None) -> Iterator[dict[str, KnownInput]]:
    """The inputs, once for each guess at the shapes that only the data can tell."""
    valid = {name: settings for name, settings in draft.inputs.items() if settings is not FAILED}
    section, options = draft.document.get("inputs"), []
    for name, axes in input_axes(draft.data, valid).items():
        assert isinstance(section, tree.Table)
        known = facts.get(name, InputFacts()) if facts is not None else None
        shapes = [[*(axes or ()), *rest] for rest in valid[name].trailing_shapes(name, draft.data, known)]
        options.append([KnownInput(name, section.key_span(name), valid[name], shape, known) for shape in shapes])
    for guess in itertools.islice(itertools.product(*options), _MAX_GUESSES):
        yield {known.name: known for known in guess}


def _guess_notes(inputs: Mapping[str, KnownInput]) -> list[Diagnostic]:
    return [
        known.span.diagnostic(
            f"assumed until the data is read: `{name}` has shape {sizes.describe([sizes.BATCH, *known.axes])}",  # type: ignore[list-item]
            "give the input a `shape` to settle it",
        )
        for name, known in inputs.items()
        if known.settings.dimensions is None
    ]


@graph.collector_paused()
def assemble(draft: Draft, facts: Mapping[str, InputFacts] | None) -> Model | None:
    """The model; None if the draft has parts that failed. Raises the faults that it finds itself."""
    candidates = list(_guessed_inputs(draft, facts))
    errors = []
    for inputs in candidates:
        faults, guesses = Faults(), _guess_notes(inputs) if len(candidates) > 1 else []
        try:
            with faults.reported(), limits.deep_stack(draft.document.span), located(None):
                model = _Assembler(draft, inputs, faults).model()
        except SpecError as error:
            errors.append(error.diagnostics)
            if isinstance(error.__context__, LimitError):
                break
            continue
        return model and replace(model, undecided=[*guesses, *model.undecided])
    first, *others = min(errors, key=len)
    notes = _guess_notes(candidates[errors.index((first, *others))]) if len(candidates) > 1 else []
    shared = all(first in found for found in errors)
    raise SpecError(first if shared else replace(first, notes=(*first.notes, *notes)), *others)


def lower(
    spec: Spec,
    facts: Mapping[str, InputFacts] | None = None,
    teacher_outputs: Mapping[str, TeacherOutputType] | None = None,
) -> Model:
    """Build a spec's graphs for training and evaluation. No parameter is allocated and no file is read.

    Without `facts` from the training data, vocabulary sizes stay symbols, and `Model.undecided` lists what was
    assumed of them. `teacher_outputs` are the types of the values that it takes from teachers.
    """
    parts = spec.document, spec.dtype, spec.data, spec.inputs, spec.train, spec.plugins
    model = assemble(Draft(*parts, teacher_outputs or {}, spec.configurations), facts)
    assert model is not None
    return model
