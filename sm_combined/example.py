"""A first analysis, of real seizure counts: ``python -m sm_combined.example``."""

from sm_combined import PoissonGammaNormal, datasets

if __name__ == "__main__":
    formula = "seizures ~ treatment + log(baseline) + (1|patient)"
    result = PoissonGammaNormal(formula, datasets.load_epilepsy()).fit()
    print(result.summary(), result.icc(), result.compare(), sep="\n\n")
