"""Dimensions: integers, or polynomials over named sizes.

Shape rules are written as ordinary integer code and work on both. Every name stands for a size, so it
is at least 0. `==` compares expressions: true means equal for all sizes, false means only "not known to
be". An ordering that does not hold for all sizes, or fail for all, raises `Undecided`.

>>> batch = symbol("batch")
>>> (batch * 12 * 32) // 384
batch
>>> evaluate(dim_min(batch, 512) + 1, {"batch": 600})
513
"""

from __future__ import annotations

import math
import operator
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

# Past this size an expression is forgotten, since nested ones can double in length at each operation.
_LONGEST_EXPRESSION = 400


class Undecided(Exception):
    """The answer depends on sizes or data that are not known yet."""


class _Atom(NamedTuple):
    """A name, or a function of dimensions that no polynomial expresses."""

    text: str
    function: str = ""
    arguments: tuple[Dim, ...] = ()


_Monomial: TypeAlias = tuple[_Atom, ...]
_Terms: TypeAlias = dict[_Monomial, int]


class Sym:
    """A dimension that depends on at least one name. Immutable."""

    __slots__ = ("terms",)

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, factor in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        terms: _Terms = {}
        for left, left_factor in self.terms.items():
            for right, right_factor in _terms(other).items():
                monomial = tuple(sorted(left + right, key=operator.attrgetter("text")))
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        product = _from_terms(terms)
        return product if len(repr(product)) <= _LONGEST_EXPRESSION else unknown()

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        quotient = exact_quotient(self, other)
        if quotient is not None:
            return quotient
        if not isinstance(other, Sym):
            constant = self.terms.get((), 0)
            quotient = exact_quotient(self - constant, other)
            if quotient is not None:
                return quotient + constant // int(other)
            # Strided layers in a row give one division, where nested ones would soon be too long to keep.
            inner = _sole_atom(self - constant)
            if inner and inner.function == "floordiv" and other > 0:
                dividend, divisor = inner.arguments
                if isinstance(divisor, int) and divisor > 0:
                    return (dividend + constant * divisor) // (divisor * other)
            # One spelling for each quotient, so that a window's count equals an exporter's formula for it.
            if other > 0 and (whole := constant // int(other)):
                return (self - whole * other) // other + whole
        return _apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return 0 if other == 0 else _apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        if is_nonnegative(self - other):
            return True
        if is_nonnegative(other - self - 1):
            return False
        raise Undecided(f"{self} >= {other}")

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        if differ(self, 0):
            return True
        raise Undecided(f"whether {self} is 0")

    def __index__(self) -> int:
        raise Undecided(f"the value of {self}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        products = (
            "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.text for atom in monomial])
            for monomial, factor in self.terms.items()
        )
        return " + ".join(sorted(products, reverse=True)).replace("+ -", "- ")


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Sym:
    return Sym({(_Atom(name),): 1})


def unknown() -> Sym:
    """A size that equals no other, such as the number of non-zero elements."""
    return symbol(f"?{secrets.token_hex(6)}")


def name_of(dim: Dim) -> str | None:
    """The name, if the dimension is a bare symbol."""
    atom = _sole_atom(dim)
    return atom.text if atom and not atom.function else None


def names_in(dims: Iterable[Dim]) -> set[str]:
    names: set[str] = set()
    for dim in dims:
        for monomial in _terms(dim):
            for atom in monomial:
                names |= names_in(atom.arguments) if atom.function else {atom.text}
    return names


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    def atom_value(atom: _Atom) -> int:
        if not atom.function:
            return sizes[atom.text]
        return _FUNCTIONS[atom.function](*(evaluate(argument, sizes) for argument in atom.arguments))

    return sum(factor * math.prod(map(atom_value, monomial)) for monomial, factor in _terms(dim).items())


def renamed(dim: Dim, rename: Callable[[str], str]) -> Dim:
    """The same expression over other names, built in an order that depends only on those."""

    def new_atom(atom: _Atom) -> Dim:
        if not atom.function:
            return symbol(rename(atom.text))
        a, b = (renamed(argument, rename) for argument in atom.arguments)
        return (_apply if atom.function == "floordiv" else _commutative)(atom.function, a, b)

    terms = [factor * product(map(new_atom, monomial)) for monomial, factor in _terms(dim).items()]
    return sum(sorted(terms, key=str))


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ceil_div(dim: Dim, divisor: int) -> Dim:
    return (dim + (divisor - 1)) // divisor


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is exact for all sizes, and it or the divisor is a single product."""
    if len(_terms(divisor)) != 1:
        divisor_terms = [_from_terms(dict([term])) for term in _terms(divisor).items()]
        candidates = (
            exact_quotient(_from_terms(dict([term])), first)
            for term in _terms(dividend).items()
            for first in divisor_terms[:1]
        )
        return next((q for q in candidates if q is not None and q * divisor == dividend), None)
    ((divisor_atoms, divisor_factor),) = _terms(divisor).items()
    terms: _Terms = {}
    for monomial, factor in _terms(dividend).items():
        if factor % divisor_factor or Counter(divisor_atoms) - Counter(monomial):
            return None
        terms[tuple((Counter(monomial) - Counter(divisor_atoms)).elements())] = factor // divisor_factor
    return _from_terms(terms)


def is_nonnegative(dim: Dim) -> bool:
    """Whether the dimension is provably at least 0."""
    return _lower_bound(dim) >= 0


def _lower_bound(dim: Dim) -> float:
    total: float = 0
    for monomial, factor in _terms(dim).items():
        bounds = [_atom_lower_bound(atom) for atom in monomial]
        if (bounds and factor < 0) or (len(bounds) > 1 and min(bounds) < 0) or -math.inf in bounds:
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _atom_lower_bound(atom: _Atom) -> float:
    if not atom.function:
        return 0
    a, b = map(_lower_bound, atom.arguments)
    if atom.function != "floordiv":
        return max(a, b) if atom.function == "max" else min(a, b)
    if b < 0 or a == -math.inf:
        return -math.inf
    # A window's count, (height - 1) // 2 + 1, is thus known to be a size.
    return min(a, 0) if isinstance(atom.arguments[1], Sym) or b == 0 else a // b


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are provably unequal. Rules reject a shape only on this."""
    if isinstance(a, Sym) or isinstance(b, Sym):
        return is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1)
    return a != b


def dim_min(a: Dim, b: Dim) -> Dim:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else _commutative("min", a, b)


def dim_max(a: Dim, b: Dim) -> Dim:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else _commutative("max", a, b)


def broadcast_dims(a: Dim, b: Dim) -> Dim:
    """The size that two broadcast to, given that they do."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    for kept, other in (a, b), (b, a):
        if not isinstance(kept, Sym):
            return kept
        atom = _sole_atom(other)
        if atom and kept in atom.arguments and atom.function in ("min", "broadcast"):
            # A table cut to the length, min(length, 512), can only broadcast to the length itself.
            if atom.function == "broadcast":
                return other
            if all(argument == kept or is_nonnegative(argument - 1) for argument in atom.arguments):
                return kept
        if other == dim_max(kept, 0):  # As a tensor's size, `kept` is not negative.
            return kept
    return _commutative("broadcast", a, b)


_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


def _terms(dim: Any) -> _Terms:
    if isinstance(dim, Sym):
        return dim.terms
    if not isinstance(dim, Integral):
        raise Undecided(f"{dim!r} is not a size")
    return {(): int(dim)} if dim else {}


def _from_terms(terms: _Terms) -> Dim:
    terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Sym(terms) if any(terms) else terms.get((), 0)


def _sole_atom(dim: Dim) -> _Atom | None:
    if isinstance(dim, Sym) and len(dim.terms) == 1:
        ((monomial, factor),) = dim.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _commutative(function: str, a: Dim, b: Dim) -> Dim:
    return _apply(function, *sorted((a, b), key=str))


def _apply(function: str, a: Dim, b: Dim) -> Dim:
    text = f"{function}({a}, {b})"
    if len(text) > _LONGEST_EXPRESSION:
        return unknown()
    arguments = tuple(dim if isinstance(dim, Sym) else int(dim) for dim in (a, b))
    return Sym({(_Atom(text, function, arguments),): 1})
