import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from sm_combined.families.derivatives import keys
from sm_combined.families.jets import Jet


def formula(e, a, b, f, gammaln, log_ndtr):
    first = gammaln(a * f.exp(e) + b) / f.sqrt(1 + e**2) - f.log1p(a / b) * f.expm1(-e * b)
    return first + log_ndtr(a - e) * f.log(b) ** 3 - 2 / (3 - e)


@pytest.mark.parametrize("e", [0.0, -1.3])
def test_every_operation_matches_high_precision_differences(e):
    wanted, at = keys(4, "ab"), {"e": e, "a": 0.7, "b": 2.1}
    variables = [Jet.variable(symbol, value, wanted) for symbol, value in at.items()]
    found = formula(*variables, np, special.gammaln, special.log_ndtr).table

    def exact(*point):
        return formula(*point, mpmath, mpmath.loggamma, lambda x: mpmath.log(mpmath.ncdf(x)))

    with mpmath.workdps(30):
        for name in wanted:
            derivative = mpmath.diff(exact, tuple(at.values()), [name.count(s) for s in at])
            assert_allclose(found[name], float(derivative), rtol=1e-10, err_msg=name)


def test_a_function_without_derivatives_is_refused():
    with pytest.raises(TypeError, match="sin"):
        np.sin(Jet.variable("e", 1.0, keys(2, "")))
