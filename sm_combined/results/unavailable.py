"""Members that users expect from other results, and that say why they do not apply here."""

from __future__ import annotations

from typing import Any


class UnavailableError(NotImplementedError, AttributeError):
    """A member does not apply. As an AttributeError, it lets ``hasattr`` say so too."""


class Unavailable:
    """A member that raises an `UnavailableError` with this advice. ``owner`` names the fit."""

    def __init__(self, advice: str, owner: str = "A mixed fit") -> None:
        self._advice = advice
        self._owner = owner
        self.__doc__ = f"Not available. {advice}"

    def __set_name__(self, cls: type, name: str) -> None:
        self._name = name

    def __get__(self, results: object, cls: type | None = None) -> Any:
        if results is None:
            return self
        raise UnavailableError(f"{self._owner} has no {self._name}. {self._advice}")
