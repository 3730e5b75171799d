"""What every family provides: a density, moments, a sampler and starting values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.families.derivatives import Table
from sm_combined.families.parameters import GAMMA_VARIANCE, RESIDUAL_SCALE, Role, Shape, Shapes

#: The kinds of heritability.
DEFINITIONS = ("combined", "observed", "narrow", "latent")


#: A function of the shapes, as a table to first order.
ShapeFunction = Callable[[Shapes], Mapping[str, Any]]


class Orthogonality(NamedTuple):
    """How the coefficients fall short of being orthogonal to the variances and shapes.

    Cox and Reid's adjustment assumes that they are. All parts describe a typical row, and depend on
    the outcomes alone, so that nested models share them.
    """

    #: What to add to the adjustment for each coefficient.
    jacobian: ShapeFunction
    #: The expected information of a row on its predictor.
    information: ShapeFunction
    #: How far a row shows a spread beyond its mean: 1 for an exact time, and 0 for a 0/1 record.
    resolution: float
    #: The part of a row's information that says nothing of the variance of its own effect.
    unseen: float


class Ridge(NamedTuple):
    """A line along which a likelihood can rise for ever, as its power and overdispersion grow."""

    #: For an overdispersion, the mean and variance of the predictor plus the covariate's part.
    moments: Callable[[Any], tuple[Any, Any]]
    #: What to say if the likelihood is highest at its end.
    at_the_end: str
    #: What to say if the power alone goes to infinity.
    infinite_power: str


class Guess(NamedTuple):
    """Rough values from which to start: the shapes, and each group's effect with its variance."""

    shapes: Shapes
    effects: Floats
    sampling_variances: Floats
    #: Of a linear family: the variance within the groups, even if it has no residual to take it.
    within: float = 0.0


class Response(ABC):
    """Checked outcomes, one to a row."""

    @abstractmethod
    def take(self, rows: Ints) -> Self:
        """The outcomes of these rows."""

    @abstractmethod
    def as_matrix(self) -> Floats:
        """Everything that is recorded, a row for each outcome."""

    @property
    @abstractmethod
    def recorded(self) -> Floats:
        """The number on record, even where it is only a bound."""

    @property
    @abstractmethod
    def exact(self) -> Floats:
        """The outcome, or NaN where it is censored."""

    @property
    @abstractmethod
    def drift(self) -> Floats:
        """-1 or 1 where a row's likelihood rises for ever as its predictor falls or grows."""

    @property
    def trials(self) -> Floats | None:
        """How many trials each proportion is out of."""
        return None

    @property
    def bounds(self) -> tuple[Floats, Floats]:
        """The least and the most that each outcome can be, in the units of the sampler."""
        return self.recorded, self.recorded

    @abstractmethod
    def as_recorded(self, drawn: Floats, rng: np.random.Generator) -> Self:
        """New outcomes of the same rows, recorded in the way that these were."""

    def tally(self) -> dict[str, int]:
        """Counts of the kinds of record, for the summary."""
        return {}


@dataclass(frozen=True)
class Uncensored(Response):
    """Outcomes that are one number each."""

    y: Floats

    def take(self, rows: Ints) -> Self:
        return type(self)(self.y[rows])

    def as_matrix(self) -> Floats:
        return self.y[:, None]

    def as_recorded(self, drawn: Floats, rng: np.random.Generator) -> Self:
        return type(self)(drawn)

    @property
    def recorded(self) -> Floats:
        return self.y

    @property
    def exact(self) -> Floats:
        return self.y


class Density(ABC):
    """The log-density of some rows, split into the part with the predictor and the rest."""

    @abstractmethod
    def terms(self, eta: Floats, shapes: Shapes, order: int, symbols: str) -> Table:
        """The part that involves ``eta``, of shape (nodes, rows), to ``order`` 0, 2 or 4.

        Derivatives are taken in ``eta`` and in the shapes named by ``symbols``.
        """

    @abstractmethod
    def constants(self, shapes: Shapes, symbols: str) -> Table:
        """The rest, by row, to second order in ``symbols``. Zero derivatives are left out."""


R = TypeVar("R", bound=Response)


@dataclass(frozen=True)
class Family(ABC, Generic[R]):
    """The distribution of an outcome given its linear predictor.

    In the moments, ``eta`` is the fixed part and ``s`` the variance of the normal part.
    """

    overdispersion: bool
    scaled: bool = False

    name: ClassVar[str]
    #: The heritabilities that suit the family, in the order that they are printed.
    definitions: ClassVar[tuple[str, ...]] = ("observed", "narrow", "latent", "combined")
    mixing: ClassVar[str] = "Gamma"  # the distribution of the overdispersion effect
    is_time: ClassVar[bool] = False  # a larger predictor is then a smaller outcome
    is_discrete: ClassVar[bool] = False
    quiet_rows: ClassVar[str]  # what rows with a drift of -1 have in common

    #: Whether an outcome is its predictor plus normal noise, so that the integral is exact.
    is_linear: ClassVar[bool] = False
    #: Those of "pql" and "moments" that it can be fitted by, beside the likelihood.
    other_methods: ClassVar[tuple[str, ...]] = ()
    #: Whether the variance has a floor, as a Poisson count's has, which data can go below.
    has_least_variance: ClassVar[bool] = False
    #: Of a family whose likelihood can rise for ever in its power and its overdispersion.
    ridge: ClassVar[Ridge | None] = None

    def declare(self) -> list[Shape]:
        """The shapes that are estimated, in the order of the parameter vector."""
        shapes = [GAMMA_VARIANCE] if self.overdispersion else []
        return [*shapes, RESIDUAL_SCALE] if self.scaled else shapes

    @cached_property
    def parameters(self) -> tuple[Shape, ...]:
        """What `declare` gives."""
        return tuple(self.declare())

    @cached_property
    def symbols(self) -> str:
        """Those of the `parameters`."""
        return "".join(shape.symbol for shape in self.parameters)

    def shape(self, role: Role) -> Shape | None:
        """The shape that has this role, if one has."""
        return next((shape for shape in self.parameters if shape.role is role), None)

    def value(self, shapes: Shapes, role: Role) -> Any:
        """That of the shape with this role, or the neutral one if there is none."""
        shape = self.shape(role)
        return role.neutral if shape is None else shapes[shape.symbol]

    def shapes_by_role(self, values: Mapping[Role, Any]) -> Shapes:
        """The inverse of `value`. Roles that the family lacks are passed over."""
        return Shapes(**{s.symbol: values[s.role] for s in self.parameters if s.role in values})

    def require_method(self, method: str, has_formulas: bool) -> None:
        """Refuse "pql" or "moments" where it does not apply, and say what does."""
        if has_formulas or not self.is_plain:
            raise ValueError(
                "Pseudo-likelihood and moments take no dispersion formula, inflation or NB1. "
                "Pseudo-likelihood's own linear form is overdispersion=False with "
                "residual_scale=True."
            )
        if method not in self.other_methods:
            raise ValueError(f"The {self.name} family is not fitted by method={method!r}.")

    def code(self, mixed: bool) -> str:
        """The thesis's name for the sub-model, such as ``PG-``."""
        return (
            self.name[0]
            + (self.mixing[0] if self.overdispersion else "-")
            + ("N" if mixed else "-")
        )

    def title(self, mixed: bool) -> str:
        """The sub-model in words."""
        return self.name + f"-{self.mixing}" * self.overdispersion + "-Normal" * mixed

    @property
    def mean_scale(self) -> str:
        """The scale on which a typical group's mean is linear in the predictor."""
        return "identity"

    @property
    def is_plain(self) -> bool:
        """Whether this is one of the thesis's families, with no further option."""
        return True

    def simpler(self) -> list[Family]:
        """This family and the special cases that a comparison shows, simplest first."""
        return [
            replace(self, overdispersion=gamma) for gamma in sorted({False, self.overdispersion})
        ]

    def without(self, role: Role) -> Family:
        """The special case in which the overdispersion or the inflation is zero."""
        return replace(self, overdispersion=False)

    def contains(self, other: Family) -> bool:
        """Whether the other family is a special case of this one."""
        return other in self.simpler()

    def shape_covariate(self, response: R) -> Floats | None:
        """What is added to the predictor, times any shape that is a power: log time, say."""
        return None

    def orthogonality(self, response: R) -> Orthogonality | None:
        """None if the coefficients are orthogonal to the shapes and variances, or nearly so."""
        return None

    def density(self, response: R, centre: Floats) -> Density:
        """The log-density, with ``centre`` taken off the shape covariate."""
        raise TypeError(f"The {self.name} family is integrated exactly, and has no table.")

    def linearise(self, response: R, eta: Floats) -> tuple[Floats, Floats]:
        """Pseudo-likelihood's working response about ``eta``, and its known variance."""
        raise TypeError(f"The {self.name} family has no pseudo-likelihood.")

    @abstractmethod
    def crude_predictor(self, response: R) -> Floats:
        """A value of the linear predictor that suits each row."""

    @abstractmethod
    def guess(self, response: R, centre: Floats, eta: Floats, groups: Ints) -> Guess:
        """Starting values, given a rough fixed part and each row's group."""

    def underdispersion(
        self, response: R, eta: Floats, predictor_variances: Floats, n_fixed: int
    ) -> float | None:
        """With `has_least_variance`: the outcomes' variance over that, if it is clearly lower."""
        return None

    def rounding_error(self, response: R) -> float:
        """How much of the log-likelihood is lost to rounding, beyond its own last digits."""
        return 0.0

    def has_variance(self, shapes: Shapes) -> bool:
        """Whether the outcome has a finite variance."""
        return True

    def with_variance(self, shapes: Shapes) -> Shapes:
        """The nearest shapes at which the outcome has a finite variance."""
        return shapes

    @abstractmethod
    def mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The mean; infinite if there is none."""

    def limiting_mean(self, eta: Floats) -> Floats:
        """The mean at infinite predictors; NaN for NaN."""
        return np.exp(-eta if self.is_time else eta).clip(
            0, None if self.mean_scale == "log" else 1
        )

    @abstractmethod
    def variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The variance; infinite if there is none."""

    @abstractmethod
    def share(self, definition: str, eta: Floats, s: Floats, g: Floats, shapes: Shapes) -> Floats:
        """A heritability, when g of the variance s is genetic."""

    @abstractmethod
    def draw(
        self, rng: np.random.Generator, eta: Floats, shapes: Shapes, like: R | None
    ) -> np.ndarray:
        """New outcomes for ``eta`` of shape (draws, rows), sampled as the rows of ``like`` were."""
