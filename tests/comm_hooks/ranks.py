"""Runs functions on real gloo ranks, forked from a server that has imported torch once."""

import contextlib
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from accelerate import PartialState
from accelerate.state import AcceleratorState, GradientState


DEADLINE = 90
_context = multiprocessing.get_context("forkserver")
FUSED = "accelerate.comm_hooks.features.quantization.kernels.numba_cpu"
_TORCH = ["torch._dynamo", "torch.distributed.optim", "torch.distributed.checkpoint.state_dict"]
_OURS = [FUSED, "accelerate.comm_hooks.session", "accelerate.comm_hooks.checkpoint.folder"]
# The server skips a module that is missing, as ours are before their patches.
_context.set_forkserver_preload([*_OURS, *_TORCH, "pytest", "hypothesis.strategies", "parameterized"])
_pools = {}
# Wherever a number of ranks is asked for, a layout may be given: a letter for each rank, which names its machine.
TWO_BY_TWO, THREE_BY_TWO, UNEQUAL = LAYOUTS = "aabb", "abccba", "aba"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def count_of(size):
    return size if isinstance(size, int) else len(size)


def _take_place(rank, size):
    if isinstance(size, str):
        os.environ["ACCELERATE_DDP_NODE"] = size[rank]


def _become_rank(rank, size, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), ACCELERATE_USE_CPU="true")
    torch.set_num_threads(1)
    # Or each new rank would compile what it imports anew.
    sys.dont_write_bytecode = False
    faulthandler.register(signal.SIGUSR1)
    # Collections then skip what the imports made, and take milliseconds.
    gc.freeze()


def _serve(rank, size, port, pipe):
    _become_rank(rank, size, port)
    assert PartialState(cpu=True).num_processes == dist.get_world_size() == size
    environment = dict(os.environ)
    while True:
        layout, function, arguments, keywords = pickle.loads(pipe.recv_bytes())
        _take_place(rank, layout)
        try:
            outcome = (None, function(*arguments, **keywords))
        except BaseException:
            outcome = (traceback.format_exc(), None)
        pipe.send_bytes(pickle.dumps(outcome))
        del outcome
        AcceleratorState._reset_state()
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(environment)
        gc.collect()


def _start(target, size, *arguments):
    port, ranks = free_port(), []
    for rank in range(size):
        ours, theirs = _context.Pipe()
        process = _context.Process(target=target, args=(rank, size, port, theirs, *arguments), daemon=True)
        process.start()
        theirs.close()
        ranks.append((process, ours))
    return ranks


def _stop(ranks):
    for process, pipe in ranks:
        process.kill()
        process.join()
        pipe.close()


def _show_stacks(ranks):
    for process, _ in ranks:
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.2)


def close_pools():
    while _pools:
        _stop(_pools.popitem()[1])


def on_ranks(function, *arguments, size=2, deadline=DEADLINE, **keywords):
    """Each rank's result. The ranks are kept for the next call unless one fails."""
    layout, size = size, count_of(size)
    ranks = _pools.pop(size, None) or _start(_serve, size)
    results, end = {}, time.monotonic() + deadline
    try:
        for _, pipe in ranks:
            pipe.send_bytes(pickle.dumps((layout, function, arguments, keywords)))
        while waiting := {pipe: rank for rank, (_, pipe) in enumerate(ranks) if rank not in results}:
            ready = wait(waiting, max(end - time.monotonic(), 0))
            if not ready:
                _show_stacks(ranks)
                raise TimeoutError(f"ranks {list(waiting.values())} hung")
            for pipe in ready:
                error, results[waiting[pipe]] = pickle.loads(pipe.recv_bytes())
                assert error is None, f"rank {waiting[pipe]} failed:\n{error}"
    except BaseException:
        _stop(ranks)
        raise
    _pools[size] = ranks
    return [results[rank] for rank in range(size)]


def _live_once(rank, size, port, pipe, layout, function, arguments):
    _become_rank(rank, size, port)
    _take_place(rank, layout)
    try:
        pipe.send_bytes(pickle.dumps(function(*arguments)))
    except BaseException as error:
        pipe.send_bytes(pickle.dumps(f"{type(error).__name__}: {error}"))
        raise


def on_new_ranks(function, *arguments, size=2, awaited=None):
    """Each rank's exit code, and its result or its error as text. Ranks that are not `awaited` are killed."""
    layout, size = size, count_of(size)
    ranks = _start(_live_once, size, layout, function, arguments)
    try:
        outcomes = []
        for rank in range(size) if awaited is None else awaited:
            process, pipe = ranks[rank]
            assert pipe.poll(DEADLINE), f"rank {rank} hung"
            try:
                result = pickle.loads(pipe.recv_bytes())
            except EOFError:
                result = None
            outcomes.append((process, result))
        for process, _ in outcomes:
            process.join(DEADLINE)
            assert process.exitcode is not None, "a rank did not exit"
        return [(process.exitcode, result) for process, result in outcomes]
    finally:
        _stop(ranks)


counts_bytes = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O counters")


def bytes_written():
    """By this process, to sockets and all else, as the kernel counts."""
    with open("/proc/self/io") as counters:
        return int(dict(line.split() for line in counters)["wchar:"])


@contextlib.contextmanager
def messages():
    """Collects printed lines and warnings in a list, which is filled at the end."""
    said = []
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("always")
        yield said
    said += printed.getvalue().splitlines() + [str(warning.message) for warning in caught]
