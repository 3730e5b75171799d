"""Work that is too large is refused before it starts, and long work can be interrupted."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sm_combined import DataError, LinearMixed, Pedigree, PoissonGammaNormal, genomic_matrix, memory
from sm_combined.clustering import WardMLM
from sm_combined.covariance import descent

N = 12_000
VALUES = pd.DataFrame({"y": np.arange(N) % 7, "x": np.arange(N) / 7, "g": np.arange(N)})
LARGE = {
    "markers": lambda: genomic_matrix(np.tile([0, 1, 2], (40_000, 1))),
    "matrix": lambda: LinearMixed(
        "y ~ (1|g)",
        VALUES,
        relationships={"g": pd.DataFrame(np.broadcast_to(1.0, (N, N)), copy=False)},
    ),
    "pedigree": lambda: Pedigree(VALUES, id="g", sire=None, dam=None).matrix(),
    "tree": lambda: WardMLM(VALUES, "x").fit(2),
    "distances": lambda: WardMLM(VALUES, "x").gower(),
    "dispersion": lambda: PoissonGammaNormal(VALUES.y, dispersion=VALUES.g),
}


@pytest.mark.parametrize("work", LARGE.values(), ids=LARGE)
def test_squares_are_refused_before_they_are_allocated(work, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1e9)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"GB of memory, and this process can have 1\.0 GB"):
            work()
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_limit_on_the_address_space_counts(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda which: (4 * 10**9, resource.RLIM_INFINITY))
    assert memory.available_memory() <= 4e9


def test_inbreeding_returns_to_python_where_ctrl_c_is_heard(monkeypatch):
    generations = 2500  # of full-sib mating, so that every sire has thousands of ancestors
    ids = np.arange(2, 2 * generations + 2)
    frame = pd.DataFrame({"id": ids + 1, "sire": ids // 2 * 2 - 1, "dam": ids // 2 * 2})
    pedigree = Pedigree(frame)
    step, calls = descent._inbreed_offspring, []

    def interrupted_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(descent, "_inbreed_offspring", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        _ = pedigree.inbreeding
    wright = [0.0, 0.0]
    while len(wright) <= generations:
        wright.append((1 + 2 * wright[-1] + wright[-2]) / 4)
    assert_allclose(pedigree.inbreeding[ids[::2] + 1], wright[1:], atol=1e-5)


def test_a_simulation_that_cannot_fit_in_memory_is_refused(counts, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1e9)
    res = PoissonGammaNormal("y ~ x + (1|g)", counts).fit()
    with pytest.raises(DataError, match=r"Simulating 10,000,000,000 sets of 240 rows.*fewer sets"):
        res.simulate(10**10)
