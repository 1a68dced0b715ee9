"""`accelerate comm-bench`, which records a script's first training step and replays it under each hook."""

import os

from ...config.schema import Feature, load


# Set in a script that `comm-bench` has started, to the folder through which the two talk.
FOLDER_VARIABLE = "ACCELERATE_COMM_BENCH_FOLDER"


def on_attach(handle: object) -> None:
    """Starts the recording with the script's first prepared model."""
    if FOLDER_VARIABLE in os.environ:
        load("features.bench.probe:process_probe")()


FEATURE = Feature(on_attach="features.bench:on_attach")
