"""Independent tasks through joblib, with a progress bar once they have taken a while."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_PATIENCE = 2.0  # seconds before a bar appears
_BATCHES_PER_WORKER = 8
_LARGEST_BATCH = 100


def in_batches(
    work: Callable[[Sequence[Any]], list[T]],
    items: Sequence[Any],
    n_jobs: int | None,
    progress: bool,
    title: str,
) -> list[T]:
    """One result for each item, in order. ``work`` takes several, since sending it has a cost.

    ``n_jobs=None`` is one process, unless a ``joblib.parallel_config`` says otherwise.
    """
    import joblib  # here, because only long work needs these two
    from tqdm.auto import tqdm

    workers = joblib.effective_n_jobs(n_jobs)
    count = max(workers * _BATCHES_PER_WORKER, len(items) // _LARGEST_BATCH)
    ends = np.linspace(0, len(items), min(count, len(items)) + 1).astype(int)
    tasks = (joblib.delayed(work)(items[a:b]) for a, b in pairwise(ends))
    found: list[T] = []
    with tqdm(total=len(items), desc=title, delay=_PATIENCE, disable=not progress) as bar:
        for batch in joblib.Parallel(n_jobs, return_as="generator", batch_size=1)(tasks):
            found += batch
            bar.update(len(batch))
    return found
