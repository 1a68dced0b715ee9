"""`accelerate comm-bench`, which records a script's first training step and replays it under each hook."""

import os

from ...config.schema import Feature
from .variables import FOLDER_VARIABLE


def _on_attach(handle: object) -> None:
    """Starts the recording with the script's first prepared model."""
    if FOLDER_VARIABLE in os.environ:
        from .probe import process_probe

        process_probe()


FEATURE = Feature(on_attach=_on_attach)
