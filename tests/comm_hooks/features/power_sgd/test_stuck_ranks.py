"""A rank that stays at exit to serve its state is sent away only if another rank may be waiting for it."""

import torch.distributed as dist

from accelerate.comm_hooks.runtime import stuck_ranks

from ...ranks import on_new_ranks
from ...runtime.checks import first_rank_in_a_collective, needs_the_recorder


def is_sent_away(has_announced_exit=True):
    """One process plays the exiting rank and the waiting rank, over a store of its own."""
    exiting, waiting = (stuck_ranks.StuckRankWatch(store) for store in [dist.HashStore()] * 2)
    if has_announced_exit:
        exiting.is_holding_up_a_rank()
    waiting.report_if_stuck()
    return exiting.is_holding_up_a_rank()


def cases_that_send_a_rank_away():
    dist.init_process_group("gloo")
    stuck_ranks._STUCK_SECONDS = stuck_ranks._SECONDS_BETWEEN_CHECKS = 0
    found = {"no collective": is_sent_away()}
    with first_rank_in_a_collective():
        found["stuck"], found["no rank is exiting"] = is_sent_away(), is_sent_away(has_announced_exit=False)
    dist.new_group([0])
    with first_rank_in_a_collective():
        found["a group without the exiting rank"] = is_sent_away()
    return [case for case, is_sent in found.items() if is_sent]


@needs_the_recorder
def test_only_a_collective_that_the_exiting_rank_must_be_part_of_sends_it_away():
    assert on_new_ranks(cases_that_send_a_rank_away)[0][1] == ["stuck"]
