"""The calls of `pretrained` in a spec: finding their checkpoints, and seeing that no head is misread."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.core import graph
from engine.core.errors import EngineError, Origin, current_origin
from engine.core.parameters import Read
from engine.core.scope import current_place
from engine.core.tensor import Tensor
from engine.models.family import Checkpoint, Family
from engine.ops.contraction import Contract
from specs.diagnostics import Diagnostic, at_origin
from specs.expressions import signatures
from specs.expressions.values import describe
from specs.lowering.vocabularies import Vocabularies, labels_of
from specs.pretrained import hub
from specs.pretrained.checkpoint import checkpoint
from specs.settings.inputs import ClassesInput, KnownInput


@dataclass(frozen=True)
class PretrainedCall:
    path: str  # under which its parameters lie
    source: str  # the model's hub name or folder
    family: Family
    input: str | None  # the input that it reads; None if its pictures come from several, or from none
    read: Tensor  # the ids or pictures
    scores: Tensor | None  # of its head, if it has `head`
    origin: Origin | None


class PretrainedCalls:
    """The calls in one lowering of a layer that takes a `Checkpoint`."""

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        sources: Mapping[Tensor, KnownInput],
        configurations: dict[str, str],
        warn: Callable[[str, str], None],
    ) -> None:
        self._inputs, self._sources, self._configurations, self._warn = inputs, sources, configurations, warn
        self.calls: list[PretrainedCall] = []

    @staticmethod
    def handles(function: Callable[..., Any]) -> bool:
        return any(one.annotation is Checkpoint for one in signatures.parameters_of(function).values())

    def _input(self, x: Any) -> KnownInput | None:
        """The whole `pieces` input that `x` is, or the one `image` input that it is computed from."""
        known = self._sources.get(x) if isinstance(x, Tensor) else None
        if known and known.settings.tokenizer_source and self._inputs[known.name] is x:
            return known
        if not (isinstance(x, Tensor) and x.is_float and x.ndim == 4):
            raise EngineError(f"pretrained needs a whole input of type `pieces`, or pictures, but found {describe(x)}")
        behind = (self._sources[node] for node in graph.topological([x]) if node in self._sources)
        images = list({one.name: one for one in behind if one.settings.type == "image"}.values())
        return images[0] if len(images) == 1 else None

    def invoke(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """The call, with the model's name replaced by its `Checkpoint`."""
        known = self._input(x := arguments["pieces"])  # before any file is fetched
        tokenizer = known.settings.tokenizer_source if known else None
        has_head = bool(arguments.get("head"))
        model = checkpoint(arguments["model"], known.name if known else "", tokenizer, has_head, self._configurations)
        source, family = hub.resolved(arguments["model"]), model.architecture
        if (family.input_type == "pieces") != bool(tokenizer):
            raise EngineError(f"{source} reads an input of type `{family.input_type}`, but found {describe(x)}")
        found = signatures.invoke(function, {**arguments, "model": model})
        if known and not tokenizer and x is self._inputs[known.name] and not known.settings.hub_keys:
            message = f"`{known.name}` is not resized and normalised as the pictures that the model was trained on"
            self._warn(message, f"give it `processor: {source}`")
        read = x if arguments.get("ids") is None else arguments["ids"]
        scores = found if isinstance(found, Tensor) else None
        name = known.name if known else None
        self.calls.append(PretrainedCall(current_place().path, source, family, name, read, scores, current_origin()))
        return found

    def misread_heads(self, vocabularies: Vocabularies) -> Iterator[Diagnostic]:
        """A fault for each head whose scores are taken for classes in another order, or for numbers in other units."""
        heads = {
            one.scores: one for one in self.calls if one.family.head in ("example", "piece") and one.scores is not None
        }

        def same_classes(node: Tensor) -> Sequence[Tensor]:
            if node in vocabularies.choices:
                return vocabularies.choices[node][:1]
            if node in heads or isinstance(node.op, Contract):
                return ()
            return node.operands

        for prediction, target in vocabularies.predictions.items() if heads else ():
            nodes = list(graph.topological([prediction], same_classes))
            calls, is_learned = [heads[x] for x in nodes if x in heads], any(isinstance(x.op, Read) for x in nodes)
            if calls and not is_learned and (number := self._sources.get(target)) and number.settings.is_standardized:
                problem = f"the head of {calls[0].source} scores in its own units, but `{number.name}` is standardised"
                yield at_origin(calls[0].origin, problem, f"give `{number.name}` `standardize: false`")
            for call, known in ((call, known) for call in calls for known in vocabularies.owners(target)):
                if disagreement := _disagreement(call, known):
                    hint = f"give `{known.name}` the head's `classes`: a list in its order, or the model's name"
                    yield at_origin(call.origin, disagreement, hint)


def _disagreement(call: PretrainedCall, known: KnownInput) -> str | None:
    """Classes that the spec lists may rename the head's. Those from the data must be the head's, in its order."""
    ours, settings = labels_of(known), known.settings
    if ours is None or not isinstance(settings, ClassesInput) or len(ours) != call.family.classes:
        return None
    theirs = call.family.config.class_names() or []
    if all(re.fullmatch(r"LABEL_\d+", name) for name in theirs):  # as `transformers` makes them up
        if settings.classes:
            return None
        return (
            f"the head of {call.source} does not name its classes, so `{known.name}` must list them in the head's order"
        )
    folded = [name.casefold() for name in theirs]
    for row, name in enumerate(ours):
        if name.casefold() != folded[row] and (name.casefold() in folded or not settings.classes):
            return f"class {row} is `{theirs[row]}` to the head of {call.source}, but `{name}` to `{known.name}`"
    return None
