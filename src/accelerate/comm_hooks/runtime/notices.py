"""Shows messages and warnings to the user once, on one rank."""

import warnings


class Notices:
    """
    Prints messages and issues warnings, each distinct text only once and only on the main rank.

    An `Accelerator` shares one `Notices` among all its models, so that a second model does not repeat a message.

    Args:
        is_main: Whether this rank is the one that shows messages.
    """

    def __init__(self, is_main: bool) -> None:
        self.is_main = is_main
        self._given: set[str] = set()

    def _is_due(self, message: str) -> bool:
        """
        Remembers `message`, and returns whether to show it: whether this object has not seen the text before, and this
        is the main rank.
        """
        is_new = message not in self._given
        self._given.add(message)
        return is_new and self.is_main

    def say(self, message: str) -> None:
        """Prints `message` on the main rank, unless this object has had the same text before."""
        if self._is_due(message):
            print(message, flush=True)

    def warn(self, *messages: str) -> None:
        """
        Issues each of `messages` as a Python warning on the main rank, unless this object has had the same text
        before.
        """
        for message in filter(self._is_due, messages):
            warnings.warn(message, stacklevel=2)
