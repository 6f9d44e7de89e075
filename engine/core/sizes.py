"""Axis sizes: integers, or integer polynomials over symbols such as `batch` and `time`.

A ragged axis is one whose size mentions a `Ragged` atom. The same polynomial then gives both the padded
size (on the atoms' extents) and each example's length (on their length tensors), so `time - 1` needs no
bookkeeping, and a gradient, having its value's shape, is ragged in the same way.

Symbols stand for integers of at least 1. Sizes are simplified as if ragged ones did too, so that a shifted
sequence with an element put in front is `time` long again; where that gives an empty row an element, it is zero.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from engine.core.errors import Origin, current_origin

if TYPE_CHECKING:
    from engine.core.tensor import Tensor


@dataclass(frozen=True)
class Symbol:
    name: str
    deferred: bool = False  # a constant that is only unknown until data is read, such as a vocabulary size

    def __str__(self) -> str:
        return self.name

    @property
    def loops(self) -> Sequence[object]:
        """The scans with whose step it varies."""
        return ()


@dataclass(frozen=True)
class ComputedSize(Symbol):
    """A size that the graph itself gives, and no feed."""


@dataclass(frozen=True)
class StepSize(Symbol):
    """A size that changes with the step of a scan. Its values at all the steps are fed as `key`."""

    loop: object = None
    key: str = ""

    @property
    def loops(self) -> Sequence[object]:
        return (self.loop,)


@dataclass(frozen=True)
class Ragged:
    """A size that differs between examples. The axes of `lengths` are the ragged axis's parents."""

    name: str = field(compare=False)
    extent: Size  # the padded size
    identity: Hashable  # equal for atoms whose lengths are equal
    lengths: Tensor = field(compare=False, repr=False)
    least: int = 1  # what simplification may take for granted

    def __str__(self) -> str:
        return self.name

    @property
    def loops(self) -> Sequence[object]:
        return self.extent.loops if isinstance(self.extent, Poly) else ()


@dataclass(frozen=True)
class Call:
    """`//`, `max` or `min` of two sizes, where no polynomial equals it."""

    function: str
    left: Size
    right: Size

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Terms are sorted by it, so working it out anew would double the cost with each level."""
        if self.function == "//":
            return f"(({self.left}) // {self.right})"
        return f"{self.function}({self.left}, {self.right})"

    @cached_property
    def least(self) -> float:
        left, right = lower_bound(self.left), lower_bound(self.right)
        if self.function == "//":
            return 0 if left >= 0 and right >= 1 else -math.inf
        return max(left, right) if self.function == "max" else min(left, right)


Atom: TypeAlias = Symbol | Ragged | Call
Monomial: TypeAlias = tuple[Atom, ...]


class Named(int):
    """An integer that error messages show with its name, as `d=128`. Arithmetic drops the name."""

    name: str

    def __new__(cls, value: int, name: str = "") -> Named:
        named = super().__new__(cls, value)
        named.name = name
        return named


class Poly:
    """A sum of products of atoms. Never constant: arithmetic returns an `int` where it can."""

    __slots__ = ("_hash", "leaves", "loops", "ragged", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))
        found: dict[Symbol | Ragged, None] = {}
        for monomial in terms:
            for atom in monomial:
                if isinstance(atom, Call):
                    found.update(dict.fromkeys([*leaves(atom.left), *leaves(atom.right)]))
                else:
                    found[atom] = None
        self.leaves = list(found)
        self.ragged = [atom for atom in found if isinstance(atom, Ragged)]
        self.loops = [loop for atom in found for loop in atom.loops]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self._hash == other._hash and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Poly):
            return NotImplemented
        return from_terms([*self.terms.items(), *terms(other).items()]) if other else self

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Poly):
            return NotImplemented
        if isinstance(other, int):
            return self if other == 1 else Poly({key: a * other for key, a in self.terms.items()}) if other else 0
        return from_terms(
            (tuple(sorted(left + right, key=_atom_order)) if left and right else left + right, a * b)
            for left, a in self.terms.items()
            for right, b in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Poly) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other if isinstance(other, int) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other) if isinstance(other, int | Poly) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, int | Poly) else NotImplemented

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in sorted_terms(self):
            shown = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            parts.append(("- " if factor < 0 else "+ ") + "*".join([*shown, *map(str, monomial)]))
        return " ".join(parts).removeprefix("+ ")


Size: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Size, ...]


def _atom_order(atom: Atom) -> tuple[str, str]:
    return str(atom), type(atom).__name__


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Poly) else {(): int(size)} if size else {}


def sorted_terms(size: Size) -> list[tuple[Monomial, int]]:
    """The terms in an order that is the same in every process, the constant last."""
    return sorted(terms(size).items(), key=lambda term: (not term[0], [*map(_atom_order, term[0])]))


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for monomial, factor in pairs:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Poly(total) if any(total) else total.get((), 0)


def of(atom: Atom) -> Poly:
    return Poly({(atom,): 1})


def symbol(name: str, *, deferred: bool = False) -> Poly:
    return of(Symbol(name, deferred))


BATCH = symbol("batch")


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` is, if it is nothing more."""
    match [*terms(size).items()]:
        case [((atom,), 1)]:
            return atom
    return None


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    number = 1
    for size in sizes:
        if isinstance(size, int):
            number *= size
        else:
            total = total * size
    return total * number


def divide_exactly(size: Size, divisor: Size) -> Size | None:
    """The polynomial quotient, or None if there is a remainder."""
    quotient: Size = 0
    if divisor == 0:
        return None

    def leading(value: Size) -> tuple[Monomial, int]:
        return min(terms(value).items(), key=lambda term: (-len(term[0]), [*map(_atom_order, term[0])]))

    divisor_atoms, divisor_factor = leading(divisor)
    while size != 0:
        monomial, factor = leading(size)
        rest = list(monomial)
        for atom in divisor_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor_factor:
            return None
        step = from_terms([(tuple(rest), factor // divisor_factor)])
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _floor_divide(size: Size, divisor: Size) -> Size:
    if divisor == 0:
        raise ZeroDivisionError("a size is divided by zero")
    exact = divide_exactly(size, divisor)
    return of(Call("//", size, divisor)) if exact is None else exact


def lower_bound(size: Size) -> float:
    """A number that `size` is never below; -inf where none is known."""
    total = 0.0
    for monomial, factor in terms(size).items():
        bounds = [1 if isinstance(atom, Symbol) else atom.least for atom in monomial]
        if bounds and (factor < 0 or min(bounds) < 0):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def larger(a: Size, b: Size) -> Size:
    if lower_bound(a - b) >= 0:
        return a
    return b if lower_bound(b - a) >= 0 else of(Call("max", *sorted((a, b), key=str)))


def smaller(a: Size, b: Size) -> Size:
    if lower_bound(a - b) >= 0:
        return b
    return a if lower_bound(b - a) >= 0 else of(Call("min", *sorted((a, b), key=str)))


_FUNCTIONS: Mapping[str, Callable[[Any, Any], Any]] = {"//": operator.floordiv, "max": larger, "min": smaller}


def fold(
    size: Size, leaf: Callable[[Symbol | Ragged], Any], functions: Mapping[str, Callable[[Any, Any], Any]] = _FUNCTIONS
) -> Any:
    """Evaluate the polynomial in any ring: on integers, other sizes or tensors."""
    total = None
    for monomial, factor in sorted_terms(size):
        value: Any = None if factor == 1 and monomial else factor
        for atom in monomial:
            if isinstance(atom, Call):
                sides = fold(atom.left, leaf, functions), fold(atom.right, leaf, functions)
                part = functions[atom.function](*sides)
            else:
                part = leaf(atom)
            value = part if value is None else value * part
        total = value if total is None else total + value
    return 0 if total is None else total


def leaves(size: Size) -> list[Symbol | Ragged]:
    return size.leaves if isinstance(size, Poly) else []


def depth(size: Size) -> int:
    """How deeply `//`, `max` and `min` are nested."""
    calls = [atom for monomial in terms(size) for atom in monomial if isinstance(atom, Call)]
    return max((1 + max(depth(call.left), depth(call.right)) for call in calls), default=0)


def ragged_atoms(size: Size) -> list[Ragged]:
    return size.ragged if isinstance(size, Poly) else []


def is_ragged(size: Size) -> bool:
    return bool(ragged_atoms(size))


def is_fixed(size: Size) -> bool:
    """Whether the size is the same in every batch."""
    return all(isinstance(atom, Symbol) and atom.deferred for atom in leaves(size))


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    if isinstance(size, int):
        return size
    replaced: Size = fold(size, lambda atom: values[atom] if atom in values else of(atom))
    return replaced


def never_negative(size: Size) -> Size:
    """A ragged size such as `time - 1`, held at 0 for an empty row."""
    when_empty = substitute(size, dict.fromkeys(ragged_atoms(size), 0))
    return size if lower_bound(when_empty) >= 0 else of(Call("max", 0, size))


def padded(size: Size) -> Size:
    """The size of the array that holds a possibly ragged axis."""
    atoms = ragged_atoms(size)
    if atoms and as_atom(size) is atoms[0]:
        return atoms[0].extent
    return substitute(size, {atom: atom.extent for atom in atoms}) if atoms else size


def _range(size: Size) -> tuple[Size, Size]:
    """Bounds below and above a size, as each of its ragged atoms goes from 0 to its extent."""

    def of_atom(atom: Atom) -> tuple[Size, Size]:
        if isinstance(atom, Ragged):
            return 0, atom.extent
        if isinstance(atom, Symbol):
            return of(atom), of(atom)
        left, right = _range(atom.left), _range(atom.right)
        if atom.function == "//":  # the larger divisor gives the smaller quotient
            right = larger(right[1], 1), larger(right[0], 1)
        return _FUNCTIONS[atom.function](left[0], right[0]), _FUNCTIONS[atom.function](left[1], right[1])

    least: Size = 0
    most: Size = 0
    for monomial, factor in terms(size).items():
        ranges = list(map(of_atom, monomial))
        low, high = product(one[0] for one in ranges), product(one[1] for one in ranges)
        least, most = least + factor * (low if factor > 0 else high), most + factor * (high if factor > 0 else low)
    return least, most


def largest(size: Size) -> Size:
    """A size that no example's exceeds. It is the padded size, unless longer examples have less, as in `10 - time`."""
    return _range(size)[1] if is_ragged(size) else size


def falls(size: Size) -> bool:
    """Whether a longer example can have less of it, as of `10 - time` or `time % 2`. It is tried at some lengths."""
    if largest(size) == padded(size):
        return False
    lengths = [*range(1, 9), *(2**power for power in range(4, 21))]
    found = [estimate(substitute(size, dict.fromkeys(ragged_atoms(size), length))) for length in lengths]
    return found != sorted(found)


def padded_shape(shape: Sequence[Size]) -> Shape:
    return tuple(map(padded, shape))


def concrete(size: Size, values: Mapping[Symbol, int]) -> int:
    """The integer that a size is once its symbols are bound."""
    if isinstance(size, int):
        return size
    total = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if isinstance(atom, Symbol):
                factor *= values[atom]
            elif isinstance(atom, Ragged):
                factor *= concrete(atom.extent, values)
            else:
                factor *= _FUNCTIONS[atom.function](concrete(atom.left, values), concrete(atom.right, values))
        total += factor
    return total


def estimate(size: Size) -> int:
    """A typical value, for choices that only affect speed."""
    size = padded(size)
    return concrete(size, {atom: 32 for atom in leaves(size) if isinstance(atom, Symbol)})


def describe_size(size: Size) -> str:
    return f"{size.name}={int(size)}" if isinstance(size, Named) and size.name else str(size)


def describe(shape: Sequence[Size]) -> str:
    """A shape by axis name: `[batch, time, d=128]`."""
    return f"[{', '.join(map(describe_size, shape))}]"


Assumption: TypeAlias = tuple[str, Origin | None]
_assumptions: ContextVar[list[Assumption] | None] = ContextVar("assumptions", default=None)


@contextmanager
def collecting_assumptions() -> Iterator[list[Assumption]]:
    """Collect what had to be assumed about deferred symbols inside the block."""
    found: list[Assumption] = []
    token = _assumptions.set(found)
    try:
        yield found
    finally:
        _assumptions.reset(token)


def assume(claim: str, *sizes: Size) -> bool:
    """Whether only data can decide a claim about these sizes. If so it is recorded, and taken as true."""
    if all(isinstance(size, int) for size in sizes) or not all(map(is_fixed, sizes)):
        return False
    if (found := _assumptions.get()) is not None:
        found.append((claim, current_origin()))
    return True


def equal_part(size: Size, parts: int) -> Size | None:
    """The size of each of so many equal parts, or None if there is no such division."""
    if parts < 1:
        return None
    exact = divide_exactly(size, parts)
    return size // parts if exact is None and assume(f"{size} is a multiple of {parts}", size) else exact


def unify(a: Size, b: Size) -> Size | None:
    """The size of an axis that two operands share, or None if they disagree."""
    if a == b:
        return b if isinstance(b, Named) else a
    if padded(a) == b:
        return a
    if padded(b) == a:
        return b
    if not isinstance(a - b, int) and assume(f"{describe_size(a)} equals {describe_size(b)}", a, b):
        return a if isinstance(a, int) else b
    return None
