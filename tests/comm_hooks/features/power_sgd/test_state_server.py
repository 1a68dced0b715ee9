import psutil
import torch
import torch.distributed as dist

from accelerate.comm_hooks.runtime.state_server import StateServer

from ...ranks import on_ranks


def threads_left_when_an_exit_would_go_ahead():
    before = {thread.id for thread in psutil.Process().threads()}
    server = StateServer(dist.group.WORLD, torch.device("cpu"), "nothing")
    server.release()
    while server._at_exit.still_active():
        pass
    return {thread.id for thread in psutil.Process().threads()} - before - {server._thread.native_id}


def test_an_exit_waits_until_the_group_is_closed():
    assert on_ranks(threads_left_when_an_exit_would_go_ahead) == [set(), set()]
