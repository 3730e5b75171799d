"""What every family provides: a density, moments, a sampler and starting values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from sm_combined.arrays import Floats, Ints
from sm_combined.families.derivatives import Table

PARAMETER_NAMES = {"r": "weibull_shape", "k": "gamma_variance"}


class Shapes(NamedTuple):
    """A family's own parameters by their symbols; the defaults switch each one off."""

    r: float = 1.0  # Weibull shape
    k: float = 0.0  # gamma variance


class Guess(NamedTuple):
    """Rough values from which to start: the shapes, and each group's effect with its variance."""

    shapes: Shapes
    effects: Floats
    sampling_variances: Floats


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

    def tally(self) -> dict[str, int]:
        """Counts of the kinds of record, for the summary."""
        return {}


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
    """A distribution whose log mean is linear in the predictor ``eta``.

    In the moments, ``eta`` is the fixed part and ``s`` the variance of the normal part.
    """

    overdispersion: bool

    name: ClassVar[str]
    quiet_rows: ClassVar[str]  # what rows with a drift of -1 have in common

    @property
    def symbols(self) -> str:
        """The shapes that are estimated, in the order of the parameter vector."""
        return "k" if self.overdispersion else ""

    def simpler(self) -> list[Family]:
        """This family and its special cases, simplest first."""
        return [type(self)(gamma) for gamma in sorted({False, self.overdispersion})]

    def shape_covariate(self, response: R) -> Floats | None:
        """The quantity that the Weibull shape multiplies, if there is one."""
        return None

    @abstractmethod
    def density(self, response: R, centre: Floats) -> Density:
        """The log-density, with ``centre`` taken off the shape covariate."""

    @abstractmethod
    def crude_predictor(self, response: R) -> Floats:
        """A value of the linear predictor that suits each row."""

    @abstractmethod
    def guess(self, response: R, centre: Floats, eta: Floats, groups: Ints) -> Guess:
        """Starting values, given a rough fixed part and each row's group."""

    def rounding_error(self, response: R) -> float:
        """How much of the log-likelihood is lost to rounding, beyond its own last digits."""
        return 0.0

    def has_variance(self, shapes: Shapes) -> bool:
        """Whether the outcome has a finite variance."""
        return True

    @abstractmethod
    def mean_slope(self, shapes: Shapes) -> float:
        """The derivative of the log mean in ``eta``."""

    @abstractmethod
    def log_mean(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The log of the mean; infinite if there is none."""

    @abstractmethod
    def log_relative_variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The log of the variance over the squared mean."""

    @abstractmethod
    def latent_variance(self, eta: Floats, s: Floats, shapes: Shapes) -> Floats:
        """The variance that the outcome and the gamma effect add on the scale of ``eta``."""

    @abstractmethod
    def draw(
        self, rng: np.random.Generator, eta: Floats, shapes: Shapes, like: R | None
    ) -> np.ndarray:
        """New outcomes for ``eta`` of shape (draws, rows), sampled as the rows of ``like`` were."""


def log_expm1(x: Floats) -> Floats:
    """``log(exp(x) - 1)`` without overflow; minus infinity at 0."""
    with np.errstate(divide="ignore"):
        return x + np.log(-np.expm1(-x))
