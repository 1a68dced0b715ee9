"""
Keeps a rank that has finished its script from holding up a rank that waits for it in a collective.

A rank with a `StateServer` stays alive at exit, in case another rank still saves a checkpoint. But the rank may have
called `sys.exit(1)`, which an exit handler cannot tell from a success. On NCCL, the other ranks would then wait in
their next collective until its timeout, because only the failed rank's exit makes the launcher end the run.

So the ranks pass two keys through the process group's key-value store:

1. A rank that has finished its script, and stays only to serve its state, sets `exiting`.
2. A rank that sees `exiting`, and has had an unfinished collective for 10 seconds since, sets `stuck`.
3. Each exiting rank that sees `stuck` stops serving, and exits.
"""

import time

import torch.distributed as dist

from .recorder_internals import has_unfinished_collective
from .torch_internals import all_groups


_STUCK_SECONDS = 10
_SECONDS_BETWEEN_CHECKS = 1


class StuckRankWatch:
    """
    Tells exiting ranks, through the key-value store `store`, when another rank is waiting for them in a collective.

    The background thread of each rank's `StateServer` polls one of the two methods: `report_if_stuck` while the script
    runs, and `is_holding_up_a_rank` once the process is at its exit.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._checked_at = self._unstuck_at = time.monotonic()

    def report_if_stuck(self) -> None:
        """
        Tells the exiting ranks to exit now, if this rank has been in a collective for 10 seconds while they stayed.

        Nothing is reported if this rank belongs to a process group that lacks some ranks. The collective may then be
        one that the exiting ranks have no part in, and this rank may still need their state for a checkpoint.
        """
        if (now := time.monotonic()) < self._checked_at + _SECONDS_BETWEEN_CHECKS:
            return
        self._checked_at = now
        may_wait_for_exiting_rank = (
            self._store.check(["exiting"])
            and len({group.size() for group in all_groups()}) <= 1
            and has_unfinished_collective(thorough=True)
        )
        if not may_wait_for_exiting_rank:
            self._unstuck_at = now
        elif now > self._unstuck_at + _STUCK_SECONDS:
            self._store.set("stuck", "")

    def is_holding_up_a_rank(self) -> bool:
        """Announces that this rank is at its exit, and returns whether another rank has reported that it is stuck."""
        self._store.set("exiting", "")
        return self._store.check(["stuck"])
