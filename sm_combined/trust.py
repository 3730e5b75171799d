"""Input that was accepted when a fit was saved, which later refusals must not lock away."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_TRUSTED = ContextVar("is_trusted", default=False)


@contextmanager
def trusted_input() -> Iterator[None]:
    """Within this block, input that is only suspect is not refused.

    It switches off refusals and nothing else, so whatever is accepted outside the block is read
    in the same way inside it.
    """
    token = _IS_TRUSTED.set(True)
    try:
        yield
    finally:
        _IS_TRUSTED.reset(token)


def is_trusted() -> bool:
    """Whether this runs within `trusted_input`."""
    return _IS_TRUSTED.get()
