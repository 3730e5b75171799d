"""What results say when they cannot answer."""

import pytest

from sm_combined import (
    CombinedResults,
    DataError,
    PoissonGammaNormal,
    QuasiGLM,
    QuasiResults,
    memory,
)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_called_incomplete(counts, tmp_path, share):
    res, path = PoissonGammaNormal("y ~ x + (1|g)", counts).fit(), tmp_path / "fit.pickle"
    res.save(path)
    content = path.read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    for load in (CombinedResults.load, QuasiResults.load, res.load):
        with pytest.raises(ValueError, match="incomplete"):
            load(path)


@pytest.mark.parametrize("name", ["bsejac", "covjac", "hessv", "bse_re", "random_effects_cov"])
def test_a_quasi_fit_says_why_it_lacks_a_member(counts, name):
    res = QuasiGLM("y ~ x", counts, "poisson").fit()
    with pytest.raises(NotImplementedError, match=f"A quasi fit has no {name}. It has no"):
        getattr(res, name)
    assert not hasattr(res, name)


@pytest.mark.parametrize("method", ["diagnose", "bootstrap"])
def test_more_refits_than_memory_holds_are_refused(counts, method, monkeypatch):
    res = PoissonGammaNormal("y ~ x + (1|g)", counts).fit()
    monkeypatch.setattr(memory, "available_memory", lambda: 16e9)
    with pytest.raises(DataError, match=r"100,000,000 refits .* Lower nrep"):
        getattr(res, method)(10**8)
