"""Polynomials with exact coefficients, for proving that two formulas are the same."""

import collections
import dataclasses
from collections.abc import Iterable
from fractions import Fraction

Monomial = tuple[str, ...]  # Sorted names, each as often as its power.


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """Equal to another only if the two agree for all values of their names."""

    terms: frozenset[tuple[Monomial, Fraction]]

    @classmethod
    def sum_of(cls, terms: Iterable[tuple[Iterable[str], Fraction]]) -> "Polynomial":
        sums: dict[Monomial, Fraction] = collections.defaultdict(Fraction)
        for names, coefficient in terms:
            sums[tuple(sorted(names))] += coefficient
        return cls(frozenset(term for term in sums.items() if term[1]))

    @classmethod
    def of(cls, value: str | float) -> "Polynomial":
        """A name, or a finite number."""
        term = ([value], Fraction(1)) if isinstance(value, str) else ([], Fraction(value))
        return cls.sum_of([term])

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return self.sum_of([*self.terms, *other.terms])

    def __neg__(self) -> "Polynomial":
        return self.sum_of((names, -coefficient) for names, coefficient in self.terms)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + -other

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return self.sum_of((a + b, p * q) for a, p in self.terms for b, q in other.terms)

    def without_constant(self) -> "Polynomial":
        return self.sum_of(term for term in self.terms if term[0])

    @property
    def degree(self) -> int:
        return max((len(names) for names, _ in self.terms), default=0)
