"""Runs at the start of each process that a test launches."""

import atexit
import gc
import os
import sys
import time


@atexit.register
def let_gloo_finish():
    """
    gloo's threads abort a rank if they free their last tensors while Python shuts down. The fork pauses for that by
    itself, and gets no help here. Ranks of plain PyTorch or of stock accelerate need this pause.
    """
    if "RANK" in os.environ and "accelerate.comm_hooks.runtime.lifetime" not in sys.modules:
        time.sleep(0.5)


# Otherwise a third of a process's start and end goes to garbage collections, while torch is imported.
gc.set_threshold(200_000)
atexit.register(gc.freeze)
