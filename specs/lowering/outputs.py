"""Outputs that speak of an input: its prediction, a list of its best classes, or a column for each class."""

from engine.core.errors import EngineError
from engine.core.sizes import describe
from engine.core.tensor import BOOL, Tensor
from engine.nn.provenance import is_probability
from engine.ops.shape import concat
from specs.lowering.criteria import Criteria
from specs.lowering.model import Output
from specs.settings.inputs import KnownInput, Shapes, VocabularyInput


def _is_list(ids: Tensor, known: KnownInput, shapes: Shapes, criteria: Criteria) -> bool:
    """Whether these are several of the input's ids for each of its values, as `topk` gives them."""
    if ids.dtype.kind != "i" or not isinstance(known.settings, VocabularyInput):
        return False
    if known.settings.dtype != "float" and ids.ndim == len(shapes[0]) + 1:
        return True
    # By its shape, [batch, k] could also be an id for each of a run's last rows, or a flag for each label.
    choices = criteria.vocabularies.choices_behind(ids).items()
    are_best = [x.shape == ids.shape and axis == scores.ndim - 1 == x.ndim - 1 for x, (scores, axis) in choices]
    return known.settings.per_example and bool(are_best) and all(are_best) and ids.width != 1


def prediction(value: Tensor, known: KnownInput, criteria: Criteria, in_runs: bool) -> Output:
    """An output that has the input's name, or names it with `as`."""
    target = criteria.inputs[known.name]
    if criteria.vocabularies.is_decoded(value):
        criteria.vocabularies.check_comparable(value, target)
    shapes = [target.shape]
    if in_runs:  # a run may have one prediction for each row, or one for all of them
        shapes.append((target.shape[0], *target.shape[2:]))
    if _is_list(value, known, shapes, criteria):
        for scores, axis in criteria.vocabularies.choices_behind(value).values():
            known.check_classes(scores, axis)
        criteria.vocabularies.predictions[value] = target
        return Output(value, unanswered=criteria.unanswered(value), named_by=known.name)
    is_ids = isinstance(known.settings, VocabularyInput) and known.settings.dtype != "float"
    if is_ids and value.shape == shapes[-1] and is_probability(value):
        value = value[..., None]  # that of class 1
    known.settings.check_prediction(known, value, shapes)
    criteria.vocabularies.predictions[value] = target
    is_single = value.dtype == BOOL or (value.is_float and value.shape[-1:] == (1,))
    positive = criteria.single_scores.positive(value, target) if is_single else 1
    return Output(value, known.name, criteria.unanswered(value), positive)


def by_class(value: Tensor, known: KnownInput, criteria: Criteria) -> Output:
    """An output with `columns`. A single probability for two classes gives that of each."""
    if not isinstance(known.settings, VocabularyInput):
        kind = known.settings.type
        raise EngineError(f"`columns` needs an input with classes, such as a `label`, but `{known.name}` is a `{kind}`")
    if not value.is_float or not value.ndim:
        found = f"{value.dtype}{describe(value.shape)}"
        raise EngineError(f"`columns` needs a number for each class of `{known.name}`, last, but found {found}")
    target = criteria.inputs[known.name]
    if known.settings.dtype != "float" and (value.ndim == 1 or value.shape == target.shape or value.width == 1):
        known.check_two_classes()
        if not is_probability(value):
            raise EngineError(
                "`columns` can make two columns of a single score only if it is a probability: use sigmoid"
            )
        own = value if value.ndim > 1 and value.width == 1 else value[..., None]
        value = concat([1 - own, own] if criteria.single_scores.positive(value, target) else [own, 1 - own], -1)
    else:
        known.check_classes(value)
        criteria.vocabularies.predictions[value] = target
    return Output(value, unanswered=criteria.unanswered(value), named_by=known.name)
