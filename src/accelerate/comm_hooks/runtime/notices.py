"""Tells the user what is in force, and what cannot take effect."""

import warnings


class Notices:
    """
    Gives each message once, on one rank. An `Accelerator` has one for all its models.

    Args:
        is_main: Whether this is that rank.
    """

    def __init__(self, is_main: bool) -> None:
        self.is_main = is_main
        self._given: set[str] = set()

    def _is_due(self, message: str) -> bool:
        is_new = message not in self._given
        self._given.add(message)
        return is_new and self.is_main

    def say(self, message: str) -> None:
        if self._is_due(message):
            print(message, flush=True)

    def warn(self, *messages: str) -> None:
        for message in filter(self._is_due, messages):
            warnings.warn(message, stacklevel=2)
