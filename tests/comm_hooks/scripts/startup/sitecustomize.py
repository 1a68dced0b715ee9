"""Spares each launched process a third of its start and end, which goes to collections while torch is imported."""

import atexit
import gc


gc.set_threshold(200_000)
atexit.register(gc.freeze)
