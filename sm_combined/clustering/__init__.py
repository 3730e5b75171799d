"""Group accessions on continuous and categorical traits together, by the Ward-MLM method."""

from sm_combined.clustering.comparison import CovarianceComparison
from sm_combined.clustering.model import WardMLM
from sm_combined.clustering.partitions import agreement
from sm_combined.clustering.results import WardMLMResults

__all__ = ["CovarianceComparison", "WardMLM", "WardMLMResults", "agreement"]
