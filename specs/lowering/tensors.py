"""Evaluating expressions over tensors: inputs, attributes, indexing, functions and initialisers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.core import graph, registry, sizes
from engine.core.errors import EngineError, current_origin, located
from engine.core.parameters import Initializer, Lookup, Read
from engine.core.scope import default_float
from engine.core.sizes import Size
from engine.core.tensor import Tensor
from engine.models.family import Checkpoint
from engine.nn.spectrogram import spectrogram
from engine.ops import index, random
from engine.ops.leaves import as_tensor, constant, placeholder, ragged_axis
from engine.ops.views import broadcast_to
from specs import limits
from specs.diagnostics import Diagnostic, Faults, Span, at_origin
from specs.document.tree import Node
from specs.expressions import hints, signatures, syntax, values
from specs.expressions.evaluator import Evaluator
from specs.expressions.names import Definition, Frame
from specs.expressions.syntax import Call, Expression, Name
from specs.expressions.values import FAILED, Values, describe
from specs.lowering import sounds, targets
from specs.lowering.criteria import Criteria
from specs.lowering.initializers import INITIALIZERS, FromVectors
from specs.settings.inputs import INPUT_TYPES, KnownInput, RaggedAxis, VocabularyInput

_ATTRIBUTES = ("shape", "width", "channels", "T", "mask")
_OF_VOCABULARIES = ("vocab_size", "counts")
_COMPARISONS = {"equal": "==", "not_equal": "!="}  # the functions that take text beside ids, as these operators do


def _exceeded_limit(node: Tensor) -> str | None:
    """A message if a tensor's shape is past one of the limits."""
    if node.ndim > limits.AXES:
        return f"a tensor here has {node.ndim} axes; the limit is {limits.AXES}"
    if any(map(values.is_too_complex, node.shape)):
        return values.TOO_COMPLEX
    if math.prod(max(size, 1) for size in node.shape if isinstance(size, int)) > limits.ELEMENTS:
        return f"a tensor of shape {sizes.describe(node.shape)} has too many elements; the limit is 2**48"
    return None


class TensorEvaluator(Evaluator):
    """Extends the evaluator of constants to inputs and tensors."""

    def __init__(self, variables: Node | None, training: bool, faults: Faults) -> None:
        super().__init__(variables, faults)
        self.inputs: dict[str, Tensor] = {}
        self.companions: dict[str, Tensor] = {}  # what is fed with an input, such as `pieces.offsets`
        self.sources: dict[Tensor, KnownInput] = {}  # inputs, and slices of them
        self.criteria = Criteria(self.inputs, self.sources, self.warn)
        self.nodes: set[Tensor] = set()
        self.warnings: list[Diagnostic] = []  # about what is valid, but probably a mistake
        self._builtins = {**values.CONSTANTS, "step": random.step(), "epoch": random.epoch(), "training": training}
        self._axes: dict[RaggedAxis, Size] = {}
        self._new_axes: set[Tensor] = set()  # the results of indexing with None

    def builtins(self) -> Mapping[str, Any]:
        return self._builtins

    def is_kind(self, name: str) -> bool:
        return name in INITIALIZERS or super().is_kind(name)

    def define_input(self, known: KnownInput) -> None:
        with located(self.origin(known.span, replace(self.top, entry=known.name), "input")):
            shape: list[Size] = [sizes.BATCH]
            for axis in known.axes:
                shape.append(self.ragged_size(axis, shape) if isinstance(axis, RaggedAxis) else axis)
            tensor = placeholder(known.name, shape, known.settings.dtype)
            tensor = known.settings.with_companions(known, tensor, self.ragged_size)
        self.companions |= {f"{known.name}.{part}": getattr(tensor, part) for part in known.settings.fed_companions}
        self.inputs[known.name], self.sources[tensor] = tensor, known
        self.root.define(known.name, Definition(known.name, known.span, "input", value=tensor), self.faults)

    def ragged_size(self, axis: RaggedAxis, outer: Sequence[Size] = (sizes.BATCH,)) -> Size:
        if axis not in self._axes:
            self._axes[axis] = ragged_axis(axis.name, tuple(outer if axis.nested else outer[:1]), axis.extent)
        return self._axes[axis]

    def whole_input(self, value: Any) -> KnownInput | None:
        """The input that a value is, unsliced."""
        known = self.sources.get(value) if isinstance(value, Tensor) else None
        return known if known and self.inputs[known.name] is value else None

    def apply(self, expression: Expression, frame: Frame, function: str, action: Callable[[], Any]) -> Any:
        value = super().apply(expression, frame, function, action)
        stack = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, Tensor)]
        while stack:
            if (node := stack.pop()) not in self.nodes:
                self.nodes.add(node)
                if (problem := _exceeded_limit(node)) is not None:
                    return self.fault(expression.span, frame, problem)
                stack += (*node.operands, *(node.op.inner() if isinstance(node.op, graph.Nested) else ()))
        self.check_size(len(self.nodes), expression.span)
        return Values(value) if type(value) in (list, tuple) else value

    def warn(self, message: str, hint: str) -> None:
        self.warnings.append(at_origin(current_origin(), message, hint))

    def binary(self, symbol: str, left: Any, right: Any) -> Any:
        for ids, text in (left, right), (right, left):
            if symbol in ("==", "!=") and isinstance(ids, Tensor) and isinstance(text, str):
                return self.criteria.vocabularies.compared(ids, text, is_equal=symbol == "==")
        if symbol in ("==", "!=") and isinstance(left, Tensor) and isinstance(right, Tensor):
            self.criteria.vocabularies.check_comparable(left, right)
        by_shape = {x.shape: x for x in (left, right) if isinstance(x, Tensor)}
        column = by_shape.get((sizes.BATCH, 1))
        if symbol != "@" and column is not None and (sizes.BATCH,) in by_shape and column not in self._new_axes:
            hint = "take [:, 0] of the column; if you do want all pairs, make the column with [:, None]"
            self.warn(f"`{symbol}` of [batch] and [batch, 1] gives [batch, batch], pairing all examples", hint)
        return super().binary(symbol, left, right)

    def check_size(self, nodes: int, span: Span) -> None:
        if nodes > limits.GRAPH_NODES:
            raise limits.exceeded(span, "the graph would have too many nodes", limits.GRAPH_NODES)

    def index(self, target: Any, keys: Sequence[Any]) -> Any:
        if not isinstance(target, Tensor):
            if isinstance(target, list) and any(isinstance(key, Tensor) for key in keys):
                return as_tensor(target)[tuple(keys)]
            return super().index(target, keys)
        for key in keys:
            if isinstance(key, bool | float | str) or callable(key):
                raise EngineError(f"an index needs whole numbers, slices or a tensor of ids, but found {describe(key)}")
        ids = self.sources.get(keys[0]) if isinstance(keys[0], Tensor) else None
        if ids and isinstance(target.op, Read) and isinstance(target.op.variable, Lookup):
            ids.check_fits(f"the lookup {target.op.variable.name} has", target.shape[0], "rows", exact=False)
        found = target[tuple(keys)]
        if any(key is None for key in keys):
            self._new_axes.add(found)
        if target in self.sources:
            self.sources[found] = self.sources[target]
        return found

    def attribute(self, attribute: syntax.Attribute, target: Any, frame: Frame) -> Any:
        if not isinstance(target, Tensor):
            return super().attribute(attribute, target, frame)
        name, known = attribute.name, self.sources.get(target)
        whole = self.whole_input(target)
        own = _ATTRIBUTES + (whole.settings.companions if whole else ())
        if name in own:
            return self.apply(attribute, frame, f".{name}", lambda: getattr(target, name))
        if types := [f"`{key}`" for key, kind in INPUT_TYPES.items() if name in kind.companions]:
            return self.fault(attribute.span, frame, f"only a whole input of type {' or '.join(types)} has `.{name}`")
        if name not in _OF_VOCABULARIES:
            names = own + _OF_VOCABULARIES
            hint = f"write {name}(x)" if name in registry.functions else hints.hint(name, names)
            return self.fault(attribute.name_span, frame, f"a tensor has no attribute `{name}`", hint)
        if known is None or (size := known.vocab_size) is None:
            found = f"`{known.name}` is of type {known.settings.type}" if known else "this is no input"
            return self.fault(attribute.span, frame, f"only an input with a vocabulary has `.{name}`, but {found}")
        if name == "vocab_size":
            return size
        counts = known.facts and known.facts.counts
        if counts is None:  # no data has been read, so only the shape matters
            return self.apply(attribute, frame, ".counts", lambda: broadcast_to(constant(1, default_float()), size))
        return self.apply(attribute, frame, ".counts", lambda: as_tensor(np.asarray(counts, default_float())))

    def function(self, call: Call, name: str, function: Callable[..., Any], frame: Frame) -> Any:
        """A call of a function that owns no parameters."""
        is_builtin = function is registry.functions.get(name)
        if is_builtin and name in values.FOLDED and not call.keywords and not call.overrides:
            given = [self.evaluate(argument, frame) for argument in call.arguments]
            if values.any_failed(given):
                return FAILED
            if (number := self.apply(call, frame, name, lambda: values.folded(name, given))) is not None:
                return number
            evaluated = zip(call.arguments, given, strict=True)
            call = replace(call, arguments=[syntax.Evaluated(one.span, [one], value) for one, value in evaluated])
        parameters, symbol = signatures.parameters_of(function), _COMPARISONS.get(name) if is_builtin else None
        if symbol:
            parameters = {key: one.replace(annotation=one.annotation | str) for key, one in parameters.items()}
        if (arguments := self.arguments(call, parameters, frame, f"`{name}`")) is FAILED:
            return FAILED
        if symbol and any(isinstance(x, str) for x in arguments.values()):
            return self.apply(call, frame, name, lambda: self.binary(symbol, *arguments.values()))
        return self.apply(call, frame, name, lambda: self.invoke(name, function, arguments))

    def invoke(self, name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        if name in ("equal", "not_equal") and all(isinstance(x, Tensor) for x in arguments.values()):
            self.criteria.vocabularies.check_comparable(*arguments.values())
        if continues := registry.continuations.get(function):
            return self.criteria.vocabularies.continued(function, continues, arguments)
        found = (self.criteria.invoke if function in registry.criteria else signatures.invoke)(function, arguments)
        if (takes := registry.id_arguments.get(function)) and isinstance(ids := arguments[takes.argument], Tensor):
            source = targets.sole_input(ids, self.sources)
            if source is not None:  # the call above has checked the shapes
                message = f"an id of `{self.sources[source].name}` is too large for {name}; to get zeros, make it -1"
                found = signatures.invoke(
                    function,
                    {**arguments, takes.argument: index.required(ids, ids < takes.count(**arguments), message)},
                )
        if function is spectrogram and arguments.get("rate"):
            sounds.check_rate(as_tensor(arguments["x"]), arguments["rate"], self.sources)
        self.criteria.vocabularies.record_choice(name, arguments, found)
        return found

    def argument(self, expression: Expression, annotation: Any, frame: Frame, what: str) -> Any:
        if annotation == Initializer | None:
            return self.guarded(frame, lambda: self.initializer(expression, frame))
        return super().argument(expression, str if annotation is Checkpoint else annotation, frame, what)

    def initializer(self, expression: Expression, frame: Frame) -> Any:
        expression, frame = self.unwrapped(expression, frame)
        if isinstance(expression, syntax.Constant) and expression.value is None:
            return None
        if isinstance(expression, syntax.Constant | syntax.List | syntax.Operation):
            hint = "for fixed values, write constant(…)"
            raise expression.span.error("`init` needs an initialiser, such as normal(std=0.1)", hint)
        definition = frame.scope.find(expression.name) if isinstance(expression, Name) else None
        if definition is not None and definition.kind == "argument":
            value = definition.value
            if value is FAILED or value is None or callable(value):
                return value
            if not isinstance(value, str):
                raise expression.span.error(f"`init` needs an initialiser, but found {describe(value)}")
            expression = Call(expression.span, str(value), expression.span)
        call = self.as_call(expression, frame, "an initialiser")
        options, init = self.build(replace(call, name=call.name or "glorot"), frame, "initialiser", INITIALIZERS)
        if isinstance(init, FromVectors):
            known = self.sources.get(options["input"])
            if not (init.input and known and isinstance(known.settings, VocabularyInput)):
                raise call.span.error("`vectors` needs the name of an input with a vocabulary, whose words it looks up")
        return init

    def value_or_name(self, expression: Expression, frame: Frame) -> Any:
        expression, frame = self.unwrapped(expression, frame)
        if isinstance(expression, Call) and expression.name in INITIALIZERS and not self.is_callable(expression):
            return self.guarded(frame, lambda: self.initializer(expression, frame))
        return super().value_or_name(expression, frame)

    def is_callable(self, call: Call) -> bool:
        """`zeros(3)` is a tensor, and `zeros()` an initialiser."""
        return call.name in registry.functions and bool(call.operands)
