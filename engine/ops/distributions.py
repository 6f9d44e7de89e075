"""Random tensors, with NumPy's arguments. Along the batch axis each example has draws of its own."""

import math
from collections.abc import Sequence

from engine.core import sizes
from engine.core.errors import EngineError, ShapeError
from engine.core.registry import functions
from engine.core.scope import default_float
from engine.core.sizes import Poly, Shape, Size, describe
from engine.core.tensor import FLOAT64, INT32, INT64, Operand, ShapeLike, Tensor
from engine.ops import elementwise, index, ragged, reduce, views
from engine.ops.elementwise import where
from engine.ops.leaves import as_tensor
from engine.ops.pointwise import as_float, cast
from engine.ops.random import random_bits
from engine.ops.scan import cumsum
from engine.ops.transcendental import cos, log, sqrt


def _uniform(shape: Sequence[Size]) -> Tensor:
    """Strictly between 0 and 1, on a grid that float32 holds exactly, so that both float types draw the same."""
    return (cast(random_bits(shape) % 2**23, default_float()) + 0.5) * 2.0**-23


def _fine_uniform(shape: Sequence[Size]) -> Tensor:
    """The same in float64, on a grid fine enough for the rarest word of a large vocabulary."""
    return (cast(random_bits(shape), FLOAT64) + (2.0**31 + 0.5)) * 2.0**-32


def _shape_of(name: str, settings: Sequence[Operand], size: ShapeLike | None) -> Shape:
    """The shape to draw: `size`, to which the settings must broadcast, or else their own."""
    if size is None and any(isinstance(one, list | tuple) for one in settings):
        raise EngineError(
            f"{name} takes its shape by name, as in {name}(size=[…]); its first arguments are bounds or moments"
        )
    shapes = [as_tensor(one).shape for one in settings]
    wanted = () if size is None else ragged.with_room(views.as_shape(size))
    joint = views.broadcast_shapes([*shapes, wanted], name)
    if size is not None and (len(joint) > len(wanted) or any(a == 1 != b for a, b in zip(wanted, joint, strict=True))):
        raise ShapeError(f"{name} cannot draw {describe(wanted)} from arguments of shape {describe(joint)}")
    return joint


@functions
def random_normal(loc: Operand = 0.0, scale: Operand = 1.0, size: ShapeLike | None = None) -> Tensor:
    """Normal draws with mean `loc` and deviation `scale`, which get gradients. By default `size` is their shape."""
    shape = _shape_of("random_normal", [loc, scale], size)
    if isinstance(scale, int | float) and not scale >= 0:
        raise EngineError(f"random_normal needs a scale of 0 or more, but got {scale}")
    standard = sqrt(-2 * log(_uniform(shape))) * cos(2 * math.pi * _uniform(shape))  # Box and Muller's transform
    return standard * scale + loc


@functions
def random_uniform(low: Operand = 0.0, high: Operand = 1.0, size: ShapeLike | None = None) -> Tensor:
    """Uniform draws between `low` and `high`, which get gradients. By default `size` is their shape."""
    shape = _shape_of("random_uniform", [low, high], size)
    if isinstance(low, int | float) and isinstance(high, int | float) and not low <= high:
        raise EngineError(f"random_uniform needs low no higher than high, but got {low} and {high}")
    return _uniform(shape) * (as_float(high) - as_float(low)) + low


@functions
def random_int(low: Operand, high: Operand | None = None, size: ShapeLike | None = None) -> Tensor:
    """Whole numbers from `low` to short of `high`; with one bound, from 0 to short of it."""
    if high is None:
        low, high = 0, low
    shape = _shape_of("random_int", [low, high], size)
    bounds = as_tensor(low), as_tensor(high)
    if any(bound.dtype.kind != "i" for bound in bounds):
        raise EngineError(f"random_int needs whole numbers as bounds, but got {bounds[0].dtype} and {bounds[1].dtype}")
    if isinstance(low, int) and isinstance(high, int) and not 0 < high - low <= 2**40:
        raise EngineError(f"random_int needs 1 to 2**40 values to choose from, but got those from {low} below {high}")
    # 63 bits, so that the remainder favours no value.
    bits = cast(random_bits(shape), INT64) * 2**31 + random_bits(shape)
    drawn = bits % elementwise.maximum(cast(bounds[1], INT64) - bounds[0], 1) + bounds[0]
    return cast(drawn, INT64 if any(bound.dtype == INT64 for bound in bounds) else INT32)


def _by_bisection(weights: Tensor, shape: Shape) -> Tensor:
    """Draws from one vector of weights, each in logarithmic time: how many running totals lie below a random level."""
    totals = cumsum(weights, 0)
    level = _fine_uniform(shape) * totals[-1]
    last = as_tensor(weights.width - 1)
    found = views.stretched(as_tensor(0), shape)
    for power in reversed(range(sizes.estimate(weights.width - 1).bit_length())):
        further = elementwise.minimum(found + 2**power, last)
        found = where(index.gather(totals, further - 1, 0) < level, further, found)
    return found


def _by_race(weights: Tensor, shape: Shape) -> Tensor:
    """Draws from each row's own weights. The least of exponential variates with these rates is such a draw."""
    rows = weights.shape[:-1]
    if len(shape) < len(rows) or None in map(sizes.unify, rows, shape):
        raise ShapeError(f"random_choice needs a size that starts with {describe(rows)}, but got {describe(shape)}")
    weights = views.reshaped(weights, (*rows, *[1] * (len(shape) - len(rows)), weights.width))
    return reduce.argmax(weights / -log(_fine_uniform((*shape, weights.width))), -1)


@functions
def random_choice(a: Operand | None = None, size: ShapeLike | None = None, p: Operand | None = None) -> Tensor:
    """Draws, with replacement, of ids below the number `a` or of rows of the tensor `a`. `p` holds weights on its last
    axis, which need not sum to 1; with more axes, it gives each row its own, and `size` starts with those axes.
    """
    weights = None if p is None else elementwise.stop_gradient(cast(p, FLOAT64))
    if weights is not None and not weights.ndim:
        raise ShapeError("random_choice needs p with a weight for each choice, but got one number")
    values = None if a is None or isinstance(a, int | Poly) else as_tensor(a)
    if values is not None and not values.ndim:
        raise ShapeError("random_choice needs a whole number, or a tensor with an axis to choose along")
    count = a if isinstance(a, int | Poly) else None if values is None else values.shape[0]
    if weights is None:
        if count is None:
            raise EngineError("random_choice needs a, p or both")
        ids = random_int(count, size=size)
    else:
        if count is not None and sizes.unify(count, weights.width) is None:
            raise ShapeError(f"random_choice has {count} choices, but p has shape {describe(weights.shape)}")
        shape = weights.shape[:-1] if size is None else views.as_shape(size)
        is_shared = weights.ndim == 1 and sizes.is_fixed(weights.width)
        ids = (_by_bisection if is_shared else _by_race)(weights, shape)
    return ids if values is None else index.take(values, ids, 0)
