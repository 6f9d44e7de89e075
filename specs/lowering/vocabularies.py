"""Text beside ids, as in `tag == "O"`: the vocabulary that a tensor's ids belong to, and the text's id in it."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from engine.core import graph, sizes
from engine.core.errors import EngineError, Origin, current_origin
from engine.core.registry import Continues
from engine.core.tensor import INT32, Array, Tensor
from engine.nn.activations import Softmax
from engine.nn.losses import MISSING
from engine.nn.provenance import ends, rearranged
from engine.ops import views
from engine.ops.leaves import Literal
from engine.ops.loop import Scan
from specs.diagnostics import Faults, at_origin, suggest
from specs.expressions import signatures
from specs.expressions.values import describe
from specs.settings.inputs import ClassesInput, KnownInput, VocabularyInput

# The functions that choose ids along an axis of scores, each with its argument that holds those.
_CHOOSERS = {"argmax": "x", "argmin": "x", "topk": "x", "viterbi": "scores", "mst": "scores", "random_choice": "p"}


class Comparison(NamedTuple):
    ids: Tensor
    text: str
    is_equal: bool
    id: Array  # [1]; the graph holds this very array, which `Vocabularies.resolve` fills in
    origin: Origin | None


def _links_of_scans(nodes: Collection[Tensor]) -> dict[Tensor, Sequence[Tensor]]:
    """For each slice, state and result of a scan, the values that it holds."""
    links: dict[Tensor, Sequence[Tensor]] = {}
    for node in nodes:
        if isinstance(op := node.op, Scan):
            sequences, initial, _ = op.split_operands(node)
            links |= {one: [sequence] for one, sequence in zip(op.slices, sequences, strict=True)}
            links |= {state: own for state, *own in zip(op.states, initial, op.next, strict=True)}
        elif isinstance(op, graph.Result) and isinstance(scan := node.operands[0].op, Scan):
            links[node] = (*scan.states, *scan.stacked)[op.position :][:1]
    return links


class Vocabularies:
    """What one lowering shows of whose ids each tensor holds.

    That may show only later, as when a decoder's `until` tests ids that an output then names as an input's. So a
    comparison is built around an id that is still unknown, and `resolve` fills it in when the graph is whole.
    """

    def __init__(self, inputs: Mapping[str, Tensor], sources: Mapping[Tensor, KnownInput]) -> None:
        self._inputs, self._sources = inputs, sources
        self.choices: dict[Tensor, tuple[Tensor, int]] = {}  # ids -> the scores and the axis that they were chosen on
        self._links: dict[Tensor, Sequence[Tensor]] = {}
        self.continuations: dict[Tensor, Tensor] = {}  # decoded ids -> the tokens whose vocabulary they have
        self.comparisons: dict[Tensor, Comparison] = {}  # by their results
        self.predictions: dict[Tensor, Tensor] = {}  # scores or ids -> the target of a loss, metric or output

    def record_choice(self, function: str, arguments: Mapping[str, Any], result: Any) -> None:
        if function == "ctc_decode" and isinstance(scores := arguments["scores"], Tensor):
            for known in self._counted_by(scores.width):
                self.continuations |= dict.fromkeys(ends(result), self._inputs[known.name])
        scores, ids = arguments.get(_CHOOSERS.get(function, "")), result[-1] if function == "topk" else result
        axis = arguments.get("axis", None if function in ("argmax", "argmin") else -1)
        if not isinstance(scores, Tensor) or not isinstance(ids, Tensor) or axis is None or ids.dtype.kind != "i":
            return
        axis = scores.axis(axis)
        others = views.replaced(scores.shape, axis)
        if ids.shape == others or (ids.ndim == scores.ndim and views.replaced(ids.shape, axis) == others):
            self.choices[ids] = scores, axis

    def continued(self, function: Callable[..., Any], traits: Continues, arguments: Mapping[str, Any]) -> Any:
        """Call a function such as `decode`, with ids in place of the tokens that its arguments name."""
        tokens, given = arguments[traits.argument], dict(arguments)
        owners = self.owners(tokens) if isinstance(tokens, Tensor) else []

        def as_ids(key: str, value: Any) -> Any:
            if isinstance(value, list):
                return [as_ids(key, one) for one in value]
            if isinstance(value, str) and len(owners) != 1:
                raise EngineError(f"`{traits.argument}` has no one vocabulary, so `{key}` must be an id, not text")
            return self.id_of(owners[0], value) if isinstance(value, str) else value

        given |= {key: as_ids(key, arguments[key]) for key in traits.named if key in arguments}
        found = signatures.invoke(function, given)
        self.continuations |= dict.fromkeys(ends(found), tokens)
        return found

    def choices_behind(self, ids: Tensor) -> dict[Tensor, tuple[Tensor, int]]:
        """The chosen ids that `ids` merely rearranges, each with its scores and their axis of classes."""
        return {x: self.choices[x] for x in graph.topological([ids], self._same_ids) if x in self.choices}

    def compared(self, ids: Tensor, text: str, is_equal: bool) -> Tensor:
        """`ids == text` or `ids != text`. Of a missing label, neither is true."""
        if ids.dtype.kind != "i":
            raise EngineError(f"text can be compared only with ids, but found {describe(ids)} beside {describe(text)}")
        unknown = np.zeros(1, INT32)
        wanted = views.reshaped(Tensor(Literal(unknown), (), INT32, (1,)), ())
        found = ids == wanted if is_equal else (ids != wanted) & (ids != MISSING)
        self.comparisons[found] = Comparison(ids, text, is_equal, unknown, current_origin())
        return found

    def inputs_behind(self, ids: Tensor) -> list[KnownInput]:
        """The inputs that `ids` rearranges, or in whose vocabulary they were decoded."""
        found = ends(ids, lambda x: [self.continuations[x]] if x in self.continuations else rearranged(x))
        return [self._sources[x] for x in found if x in self._sources]

    def check_comparable(self, a: Tensor, b: Tensor) -> None:
        """Refuse to compare the ids of two inputs that give one id to different values."""
        if a.dtype.kind != "i" or b.dtype.kind != "i":
            return
        for one, other in product(self.inputs_behind(a), self.inputs_behind(b)):
            for id, texts in enumerate(zip(labels_of(one) or (), labels_of(other) or (), strict=False)):
                if texts[0] != texts[1]:
                    raise EngineError(
                        f"the ids of `{one.name}` and `{other.name}` cannot be compared, since their vocabularies "
                        f"differ: {id} is {describe(texts[0])} in one and {describe(texts[1])} in the other; "
                        f"to share one, give `{other.name}` the setting `vocab: {one.name}`"
                    )

    def resolve(self, nodes: Collection[Tensor], faults: Faults, is_whole: bool) -> None:
        """Look up the text of each comparison. A fault elsewhere may hide whose ids it has, which is then no fault."""
        if not self.comparisons:
            return
        self._links, is_whole = _links_of_scans(nodes), is_whole and not faults
        predicted: dict[Tensor, list[KnownInput]] = defaultdict(list)
        for prediction, target in self.predictions.items():
            for node in self._scores_behind(prediction):
                predicted[node] += self.owners(target)
        for one in self.comparisons.values():
            owners = self.owners(one.ids, predicted)
            if len(owners) == 1:
                try:
                    one.id[0] = self.id_of(owners[0], one.text)
                except EngineError as error:
                    faults.add(at_origin(one.origin, error.message))
            elif owners:
                names = " and ".join(f"`{known.name}`" for known in owners)
                faults.add(at_origin(one.origin, f"these ids mix the vocabularies of {names}, so text names no one id"))
            elif is_whole or not any(x in self.choices or x.loops for x in ends(one.ids, self._same_ids)):
                message = f"{describe(one.text)} is compared with ids that have no vocabulary"
                hint = "it needs the ids of an input such as a `label`, `tags` or `tokens`, or a prediction of one"
                faults.add(at_origin(one.origin, message, hint))

    def is_decoded(self, ids: Tensor) -> bool:
        return any(x in self.continuations for x in ends(ids))

    def _same_ids(self, node: Tensor) -> Sequence[Tensor]:
        if node in self.continuations:
            return [self.continuations[node]]
        return () if node in self.choices else self._links.get(node) or rearranged(node)

    def _scores_behind(self, prediction: Tensor) -> list[Tensor]:
        """The ids and scores that a prediction is, or that it is chosen by, with the same classes last."""

        def same_classes(node: Tensor) -> Sequence[Tensor]:
            if node in self.choices:
                scores, axis = self.choices[node]
                return [scores] if axis == scores.ndim - 1 else []
            found = node.operands[1:] if isinstance(node.op, Softmax) else self._same_ids(node)
            return [x for x in found if not node.is_float or x.shape[-1:] == node.shape[-1:]]

        return [x for x in graph.topological([prediction], same_classes) if views.constant_value(x) is None]

    def owners(self, ids: Tensor, predicted: Mapping[Tensor, Sequence[KnownInput]] | None = None) -> list[KnownInput]:
        """An input for each vocabulary that `ids` come from. There is none if any of them come from elsewhere."""
        found: dict[str, KnownInput] = {}
        for node in ends(ids, self._same_ids):
            if views.constant_value(node) is not None:
                continue
            own = [self._sources[node]] if node in self._sources else []
            own = own or [known for x in self._scores_behind(node) for known in (predicted or {}).get(x, ())]
            if not (own := [x for x in own or self._sized_by(node) if _has_names(x)]):
                return []
            found |= {getattr(known.settings, "vocab", None) or known.name: known for known in own}
        return list(found.values())

    def counted_input(self, ids: Tensor) -> KnownInput | None:
        """The one input with a number of ids that `ids` rearranges, if there is one."""
        found = [self._sources.get(x) for x in ends(ids) if views.constant_value(x) is None]
        return found[0] if len(found) == 1 and found[0] and found[0].vocab_size is not None else None

    def _sized_by(self, ids: Tensor) -> list[KnownInput]:
        """The input whose `vocab_size` is the number of scores that the ids were chosen among."""
        if ids not in self.choices:
            return []
        scores, axis = self.choices[ids]
        return self._counted_by(scores.shape[axis])

    def _counted_by(self, size: sizes.Size) -> list[KnownInput]:
        """The input whose `vocab_size` this is, if any."""
        name, _, attribute = (size.name if isinstance(size, sizes.Named) else str(size)).partition(".")
        return [self._sources[self._inputs[name]]] if attribute == "vocab_size" and name in self._inputs else []

    def id_of(self, known: KnownInput, text: str) -> int:
        """The id of a token or class; 0 while the vocabulary is not known."""
        if (labels := labels_of(known)) is None:
            if known.facts is None or is_made_up(known):
                return 0
            raise EngineError(f"the ids of `{known.name}` have no names here, so write the id in place of the text")
        owner = self._sources[self._inputs.get(getattr(known.settings, "vocab", ""), self._inputs[known.name])]
        is_lower = any(getattr(one.settings, "lower", False) for one in (known, owner))
        composed = unicodedata.normalize("NFC", text)
        for spelling in text, composed, composed.lower() if is_lower else composed:
            if spelling in labels:
                return labels.index(spelling)
        hint = suggest(text, labels[:10_000])
        raise EngineError(f'the vocabulary of `{known.name}` has no "{text[:60]}"{f"; {hint}" if hint else ""}')


def labels_of(known: KnownInput) -> Sequence[str] | None:
    """The text of each id, if the data or the input's `classes` have told it."""
    if known.facts is None or is_made_up(known):
        return known.settings.classes if isinstance(known.settings, ClassesInput) else None
    return known.facts.labels


def is_made_up(known: KnownInput) -> bool:
    """Whether an input's vocabulary only stands in for that of the data, so that names and sizes need not fit it."""
    return isinstance(known.settings, VocabularyInput) and known.facts is not None and known.facts.is_synthetic


def _has_names(known: KnownInput) -> bool:
    return isinstance(known.settings, VocabularyInput) or known.settings.tokenizer_source is not None
