"""Calling losses and metrics with what the inputs say of their targets: gaps, classes, labels and units."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from engine.core import graph, registry
from engine.core.errors import EngineError, Origin, current_origin, located
from engine.core.registry import Criterion
from engine.core.tensor import Tensor
from engine.nn import provenance
from engine.nn.losses import MISSING, UNSEEN, chosen_gaps, hinge, is_binary, is_learnt, like_prediction
from engine.nn.metrics import target_ids
from engine.ops import index, reduce, views
from engine.ops.elementwise import LESS, LESS_EQUAL, where
from engine.ops.leaves import Input, as_tensor
from engine.ops.pointwise import Pointwise, as_float
from specs.expressions import signatures
from specs.lowering import targets, texts
from specs.lowering.classes import Classes
from specs.lowering.model import Match
from specs.lowering.single_scores import SingleScores, opposite
from specs.lowering.vocabularies import Vocabularies
from specs.settings.inputs import KnownInput, VocabularyInput
from specs.settings.training import Goal


def _has_one_score(traits: Criterion, prediction: Tensor, target: Tensor) -> bool:
    may_be_binary = traits.target == "classes_or_binary" and prediction.dtype.kind != "i"
    return traits.target == "binary" or (may_be_binary and is_binary(prediction, target))


class Criteria:
    """The calls of losses and metrics in one lowering. Each function's `Criterion` says how it is treated."""

    def __init__(
        self, inputs: Mapping[str, Tensor], sources: Mapping[Tensor, KnownInput], warn: Callable[[str, str], None]
    ) -> None:
        self.inputs, self.sources, self.warn = inputs, sources, warn
        self.vocabularies = Vocabularies(inputs, sources)
        self.goals: dict[Tensor, Goal] = {}  # of each result
        self.in_file_units: dict[Tensor, Tensor] = {}  # errors on standardised numbers -> the same, scaled back
        self.predicted: dict[Tensor, str] = {}  # scores or ids -> the input that they are compared with
        self.pairs: dict[Tensor, tuple[Tensor, Tensor]] = {}  # each result -> its prediction and its target
        self.negatives_left_out: dict[str, Origin | None] = {}  # see `Model`
        self.cut_at_zero: dict[Tensor, Origin | None] = {}  # see `Graph`
        self.logits: set[Tensor] = set()  # likewise
        self.matches: list[Match] = []
        self.single_scores = SingleScores(self.vocabularies)
        self._counts: dict[Tensor, Tensor] = {}  # each result -> how many targets take part in it

    def invoke(self, function: Callable[..., Tensor], arguments: Mapping[str, Any]) -> Tensor:
        traits = registry.criteria[function]
        tensors = {key: x for key in signatures.parameters_of(function) if isinstance(x := arguments.get(key), Tensor)}
        given = {**arguments, **self._arguments_from_input(function, traits, arguments, tensors)}
        pair = None
        for before, key in pairwise(tensors):
            if key == traits.target_argument:
                pair = tensors[before], tensors[key]
                self.vocabularies.predictions[pair[0]] = pair[1]
                if known := self.sources.get(tensors[key]):
                    self.predicted[tensors[before]] = known.name
        if pair and traits.compares_text:
            return self._invoke_on_text(function, given, *pair)
        if traits.target_argument in given:
            target = as_tensor(given[traits.target_argument])
            prediction = as_tensor(given[next(iter(signatures.parameters_of(function)))])
            given |= Classes(function, target, self.vocabularies).options(prediction, given, self.warn)
            given[traits.target_argument] = self._with_gaps(function, prediction, target, given)
        if pair and traits.goal == "max":
            self.vocabularies.check_comparable(*pair)
        if traits.goal == "max":
            given |= {key: self._answered(given[key]) for key in tensors if key != traits.target_argument}
        if traits.target:
            found = self._invoke_on_target(function, traits, given, target)
        else:
            found = signatures.invoke(function, given)
        self.goals[found] = traits.goal
        if pair:
            self.pairs[found] = pair
            marked = given[traits.target_argument]
            marked = marked if traits.target in ("numbers", None) or function is hinge else chosen_gaps(marked)
            if not is_learnt(marked):
                self._counts[found] = targets.counted(marked, traits.goal)
        return found

    def _invoke_on_text(
        self, function: Callable[..., Tensor], given: Mapping[str, Any], prediction: Tensor, target: Tensor
    ) -> Tensor:
        if self.vocabularies.is_decoded(target):
            raise EngineError(f"{function.__name__} takes the decoded ids first, and then the input with the true text")
        self.vocabularies.check_comparable(prediction, target)
        if prediction.is_float and prediction.ndim == 3 and (known := self._input_of(target)):
            known.check_classes(prediction)
        reference = texts.reference(function.__name__, target, self.sources)
        found = function(**{**given, "prediction": self._answered(prediction), "target": reference})
        self.goals[found] = registry.criteria[function].goal
        return found

    def follow_loss(self, terms: Sequence[Tensor]) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Let the calls and outputs that come after the loss read single scores as it does. Returns its `pairs`."""
        nodes = set(graph.topological(terms))
        pairs = {loss: pair for loss, pair in self.pairs.items() if loss in nodes}
        self.single_scores = SingleScores(self.vocabularies, pairs.values())
        for call, (scores, target) in self.pairs.items():
            if call not in pairs and is_binary(scores, target) and not self.single_scores.positive(scores, target):
                with located(call.origin):
                    message = "this call takes the score for that of class 1, but the loss trains it for class 0"
                    self.warn(message, "give it the loss's target, or write it under `metrics`")
        return pairs

    def counts_behind(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """How many targets each call has that `values` come from. Empty if they read the data in any other way too."""
        found = graph.topological(values, lambda x: () if x in self._counts else x.operands)
        if any(isinstance(x.op, Input) and x.ndim for x in found):
            return ()
        return [self._counts[x] for x in found if x in self._counts]

    def _with_gaps(
        self, function: Callable[..., Tensor], prediction: Tensor, target: Tensor, given: Mapping[str, Any]
    ) -> Tensor:
        """The target with its inputs' gaps marked, and no others.

        To a metric the unknown row is never right, and a loss whose `blank` is that row skips it.
        """
        ignored = given.get("ignore_label")
        name, traits = function.__name__, registry.criteria[function]
        inputs = {x: self.sources[x].settings for x in self.inputs.values()}
        ids = {x: isinstance(one, VocabularyInput) for x, one in inputs.items() if one.has_gaps or one.type == "heads"}
        is_number, is_metric = traits.target == "numbers", traits.goal == "max"
        is_ids = target.dtype.kind == "i" and not is_number
        has_one_score = _has_one_score(traits, prediction, target)
        for x in targets.unexamined(target) if is_ids else ():
            if x in inputs and x not in ids and inputs[x].dtype in ("int64", "float"):
                self._note_negatives(name, self.sources[x])
        sides = targets.negative_sides(target, function is hinge and is_ids) if has_one_score else None
        by_name, choices = self.vocabularies.comparisons, self.vocabularies.choices
        gaps = targets.Gaps(ids, by_name, choices, sides, needs_a_class=not is_number and not has_one_score)
        marked = gaps.marked(target, is_number)
        if not is_learnt(target) or (is_metric and not target.loops):
            marked = targets.without_made_gaps(marked, name, self._standardize_hint(target), is_ids, ignored)
        if has_one_score and traits.target != "binary" and target.is_float:
            marked = self._two_classes(name, is_metric, target, marked)
            if is_metric and (unseen := gaps.unseen(target)) is not None:
                marked = where(unseen, UNSEEN, target_ids(name, marked))
        is_blank = "blank" in signatures.parameters_of(function) and given.get("blank", 0) == 0
        if (is_metric or is_blank) and is_ids:
            rows = {x: x == 0 for x, one in inputs.items() if isinstance(one, VocabularyInput) and one.has_unknown_row}
            rows |= {
                x: x == facts.unknown for x in inputs if (facts := self.sources[x].facts) and facts.unknown is not None
            }
            if (unknown := provenance.propagated(target, rows)) is not None:
                marked = where(unknown, UNSEEN, marked)
        return marked

    def _two_classes(self, name: str, is_metric: bool, target: Tensor, marked: Tensor) -> Tensor:
        """Standardised numbers as 0 and 1, since two values lie on either side of their mean. Others stay as they are.

        A metric refuses a value just above the mean, which is the sign of a column that has more than two.
        """
        found = [self.sources.get(x) for x in targets.origins(target)]
        if not found or not all(known and getattr(known.settings, "standardize", False) for known in found):
            return marked
        if is_metric:
            marked = chosen_gaps(marked)
            message = f"{name} cannot tell two classes in its target{self._standardize_hint(target)}"
            marked = index.required(marked, ~((marked > 0) & (marked <= 0.5)), message)
        return where(marked == marked, as_float(marked > 0), marked)

    def _note_negatives(self, name: str, known: KnownInput) -> None:
        """Record that a call takes an input's negative numbers for missing ids, and warn if the data has any."""
        if (
            known.name not in self.negatives_left_out
            and known.facts
            and (tally := known.facts.tally)
            and tally.negative
        ):
            self.warn(
                f"`{known.name}` is negative in {tally.negative:,} of {tally.examples:,} training examples, "
                f"and {name} takes such values for no class",
                f"if they are classes, make `{known.name}` a `label`",
            )
        self.negatives_left_out.setdefault(known.name, current_origin())

    def _standardize_hint(self, target: Tensor) -> str:
        for node in graph.topological([target]):
            if (known := self.sources.get(node)) and getattr(known.settings, "standardize", False):
                return f"; `{known.name}` is standardised, so it has negative values: give it `standardize: false`"
        return ""

    def _answered(self, ids: Tensor) -> Tensor:
        """Predicted ids, with no answer where they were chosen by scores that hold a NaN."""
        marks = {x: self._chosen_by_nan(x) for x in self.vocabularies.choices_behind(ids)}
        is_nan = provenance.propagated(ids, marks) if ids.dtype.kind == "i" else None
        return ids if is_nan is None else where(is_nan, MISSING, ids)

    def _chosen_by_nan(self, x: Tensor) -> Tensor:
        """Where a choice of ids, or a comparison, met a NaN."""
        if x not in self.vocabularies.choices:
            a, b = x.operands
            return views.stretched((a != a) | (b != b), x.shape)
        scores, axis = self.vocabularies.choices[x]
        return views.stretched(reduce.sum(scores != scores, axis, keepdims=x.ndim == scores.ndim) > 0, x.shape)

    def unanswered(self, output: Tensor) -> Tensor | None:
        """Where an output holds what was chosen by scores that hold a NaN. None if it holds no such choice."""

        def is_choice(x: Tensor) -> bool:
            return x in self.vocabularies.choices or (x.op in (LESS, LESS_EQUAL) and x.operands[0].is_float)

        def decided_by(x: Tensor) -> Sequence[Tensor]:
            """A function of a choice alone, such as `where(score > 0, 1, 0)`, has no more of an answer than it has."""
            if is_choice(x):
                return ()
            varying = [one for one in x.operands if views.constant_value(one) is None]
            return varying if isinstance(x.op, Pointwise) and len(varying) == 1 else provenance.rearranged(x)

        marks = {x: self._chosen_by_nan(x) for x in provenance.ends(output, decided_by) if is_choice(x)}
        return provenance.propagated(output, marks, decided_by) if marks else None

    def _input_of(self, target: Tensor) -> KnownInput | None:
        """The input that a value merely rearranges."""
        found = targets.sole_input(target, self.sources)
        return None if found is None else self.sources[found]

    def _arguments_from_input(
        self, function: Callable[..., Any], traits: Criterion, given: Mapping[str, Any], tensors: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """The arguments that the input behind the target, which is the last of the tensors, supplies or replaces."""
        values = list(tensors.values())
        if not values or not (known := self._input_of(values[-1])):
            return {}
        facts: dict[str, Any] = {"num_classes": known.vocab_size}
        if isinstance(known.settings, VocabularyInput):
            facts["labels"] = (known.facts and known.facts.labels) or ()
        found = {
            key: facts[key] for key in signatures.parameters_of(function) if key in facts and given.get(key) is None
        }
        if traits.tests_equality and len(values) == 2:
            pair = known.settings.compared(known, function.__name__, values, values[1] is self.inputs[known.name])
            found |= zip(tensors, pair, strict=True)
        return found

    def _invoke_on_target(
        self, function: Callable[..., Any], traits: Criterion, given: Mapping[str, Any], written: Tensor
    ) -> Tensor:
        """Call a function of (prediction, target), and check it against the input that the target is, if it is one."""
        name, keys = function.__name__, (next(iter(signatures.parameters_of(function))), traits.target_argument)
        prediction, target = (as_tensor(given[key]) for key in keys)
        known = self._input_of(written)
        if _has_one_score(traits, prediction, target) and not self.single_scores.positive(prediction, written):
            given = {**given, keys[0]: opposite(prediction)}
        if any(
            x.origin and x.origin.function == traits.applies for x in (prediction, *provenance.ends(prediction)[:1])
        ):
            message = f"{name} applies {traits.applies} itself, so here it is applied twice"
            self.warn(message, "give it the scores before that")
        if traits.target == "binary" and known and known.settings.is_standardized:
            raise EngineError(
                f"{name} needs a target in 0..1, but `{known.name}` is standardised; "
                "make it a `label`, or a `number(standardize=false)`"
            )
        found: Tensor = signatures.invoke(function, given)
        if not found.loops:
            named = (known.name, known.vocab_size) if known else (None, None)
            self.matches.append(Match(as_tensor(given[keys[0]]), target, traits, *named))
        if traits.applies == "sigmoid":
            self.logits.update(provenance.ends(prediction))
        if traits.in_target_units:
            self._record_file_units(found, function, given, keys)
        may_cut = traits.goal == "max" and traits.target != "numbers" and not traits.ranks
        if (
            may_cut
            and prediction.is_float
            and is_binary(prediction, target)
            and not provenance.is_probability(prediction)
        ):
            self.cut_at_zero[prediction] = current_origin()
        if known is None or traits.target == "numbers":
            return found
        if _has_one_score(traits, prediction, target):
            known.check_two_classes()
        elif prediction.is_float and prediction.ndim == target.ndim + 1 and not given.get("flatten"):
            known.check_classes(prediction, given.get("axis", -1))
        return found

    def _record_file_units(
        self, error: Tensor, function: Callable[..., Any], arguments: Mapping[str, Any], keys: tuple[str, str]
    ) -> None:
        """Record what an error against standardised numbers comes to in the file's units."""
        prediction, target = like_prediction("", *(as_float(arguments[key]) for key in keys))
        for side in (target, prediction):
            known = {x: self.sources.get(x) for x in targets.origins(side)}
            scales = {x: one.facts.scale for x, one in known.items() if one and one.facts and one.settings.has_units}
            if not scales:
                continue
            unit, scaled = max(scales.values()), error
            if len(known) > 1:
                ratios = targets.element_scales(side, scales, unit)
                pair = {keys[0]: prediction * ratios, keys[1]: target * ratios}
                scaled = signatures.invoke(function, {**arguments, **pair})
            self.in_file_units[error] = scaled * unit
            return
