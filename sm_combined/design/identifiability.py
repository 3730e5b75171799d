"""Whether the data can tell the variance parameters apart.

They act through the covariance of the rows, once the fixed effects are projected out. So each
parameter's image there must be independent of the others'. The images are too large to form, and
are compared by what they do to a few random vectors.
"""

from __future__ import annotations

import numpy as np

from sm_combined.arrays import Floats
from sm_combined.design.design import Design
from sm_combined.design.terms import RandomTerm
from sm_combined.errors import DataError, listing
from sm_combined.linalg.whitening import invert_triangular

_SAME = 1e-6


def _images(term: RandomTerm, probes: Floats) -> Floats:
    """``Z (K x E) Z'`` times the probes, for each direction E in which the covariance can move."""
    z, count = (term.design @ term.covariance.whiten).T, len(term.levels)
    sums = np.array([[np.bincount(term.codes, a * probe, count) for a in z] for probe in probes])
    if term.relationship:
        sums = term.relationship.times(sums.reshape(-1, count).T).T.reshape(sums.shape)
    moved = term.covariance.directions()[:, None] @ sums
    return np.array([(part[:, :, term.codes] * z).sum(axis=1) for part in moved])


def _is_plainly_identified(design: Design, with_residual: bool) -> bool:
    if len(design.terms) != 1 or (with_residual and design.submodels):
        return not design.terms and not (with_residual and design.submodels)
    (term,), width = design.terms, len(design.exog_names)
    replicated = len(design.index) > term.n_recorded + width or not with_residual
    return (
        term.effects == ("Intercept",)
        and term.n_recorded > width
        and replicated
        and not term.relationship
    )


def require_identified(design: Design, residual_names: list[str]) -> None:
    """Refuse a design whose variance components cannot be separated, and name them."""
    if (trials := design.response.trials) is not None:
        for term in design.terms:
            if not term.relationship and np.bincount(term.codes, trials).max() == 1:
                raise DataError(
                    f"Each level of {term.name!r} has one trial and no relatives, so the data say "
                    "nothing about its variance. Group by family, or give relationships=."
                )
    if _is_plainly_identified(design, bool(residual_names)):
        return
    whiten, rows = invert_triangular(design.exog_factor), len(design.index)

    def projected(x: Floats) -> Floats:
        return x - (x @ design.exog @ whiten) @ whiten.T @ design.exog.T / rows

    # With few groups, one vector has too few dimensions in which the images could differ.
    count = 1 if all(term.n_recorded > 30 for term in design.terms) else 6
    probes = projected(np.random.default_rng(0).standard_normal((count, rows)))
    images = [_images(term, probes) for term in design.terms]
    names = [name for term in design.terms for name in term.parameter_names] + residual_names
    if residual_names:
        varying = design.submodels.get("dispersion")
        images.append(probes * (varying.matrix.T if varying else np.ones((1, rows)))[:, None])
    whole = np.concatenate(images)
    left = projected(whole.reshape(-1, rows)).reshape(len(names), -1)
    lengths = np.linalg.norm(left, axis=1)
    raw = np.linalg.norm(whole.reshape(len(names), -1), axis=1)
    if (hidden := lengths <= _SAME * raw + 1e-9 * np.sqrt(rows)).any():
        raise DataError(
            f"The data say nothing about {listing(np.array(names)[hidden])}. This happens when a "
            "factor is both fixed and random, or when an effect does not vary within groups. "
            "Remove it from the fixed or the random part."
        )
    values, vectors = np.linalg.eigh(left @ left.T / np.outer(lengths, lengths))
    if values[0] < _SAME**2:
        raise DataError(
            f"The data cannot separate {listing(np.array(names)[abs(vectors[:, 0]) > 1e-3])}. This "
            "happens when groups have one record and no relatives, when two groupings are the "
            "same, or when an effect does not vary within groups. Remove a random term or effect."
        )
