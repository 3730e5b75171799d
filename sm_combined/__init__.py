"""Combined models for counts, times and proportions, and their heritability, on statsmodels."""

from sm_combined import closed_form, datasets
from sm_combined.covariance.genomic import genomic_matrix
from sm_combined.covariance.pedigree import Pedigree
from sm_combined.errors import (
    ComparisonError,
    DataError,
    FormulaError,
    IntegrationWarning,
    LabelWarning,
    NotEstimableError,
)
from sm_combined.models.counts import PoissonGammaNormal
from sm_combined.models.linear import LinearMixed
from sm_combined.models.proportions import BinomialBetaNormal
from sm_combined.models.quasi import QuasiGLM
from sm_combined.models.times import ExponentialGammaNormal, WeibullGammaNormal
from sm_combined.results.comparison import Comparison, compare
from sm_combined.results.linear import LinearMixedResults
from sm_combined.results.quasi import QuasiResults
from sm_combined.results.ratio import Ratio
from sm_combined.results.results import CombinedResults

__version__ = "0.1.0"

__all__ = [
    "BinomialBetaNormal",
    "CombinedResults",
    "Comparison",
    "ComparisonError",
    "DataError",
    "ExponentialGammaNormal",
    "FormulaError",
    "IntegrationWarning",
    "LabelWarning",
    "LinearMixed",
    "LinearMixedResults",
    "NotEstimableError",
    "Pedigree",
    "PoissonGammaNormal",
    "QuasiGLM",
    "QuasiResults",
    "Ratio",
    "WeibullGammaNormal",
    "closed_form",
    "compare",
    "datasets",
    "genomic_matrix",
]
