"""
Builds the error message for communication that has failed. The message says whether this rank or another rank is the
cause, and which rank if that is known.
"""

import re
from collections.abc import Callable

import torch.distributed as dist


# gloo's errors have no class of their own, but they name the source file that raised them.
_FROM_BACKEND = re.compile(r"gloo/transport|NCCL (error|communicator)")
# Functions that a feature registers to name the missing ranks. Each is called with the error of a failed exchange. It
# returns an indented line for each missing rank, or an empty string.
explainers: list[Callable[[BaseException], str]] = []


def is_caused_by_peer(error: BaseException) -> bool:
    """
    Returns whether `error` comes from the distributed backend, which usually means that another rank has died or is
    late.
    """
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and _FROM_BACKEND.search(str(error)) is not None
    )


def describe_failure(what: str, rank: int, error: BaseException, asks_peers: bool) -> str:
    """
    Returns the message to show for `error`, which says whether this rank or another rank has caused the failure. Any
    error from gloo or NCCL is put down to another rank.

    Args:
        what: Names what has failed, such as "The int4 communication hook".
        rank: This rank.
        asks_peers: Whether to call the functions registered in `explainers`, which name the ranks that have died or
            stalled. That can take some seconds.
    """
    missing = "".join(explain(error) for explain in explainers) if asks_peers else ""
    if not is_caused_by_peer(error):
        return f"{what} failed on rank {rank}: {error!r}"
    cause = f"other ranks:\n{missing}\n" if missing else "another rank. "
    return f"{what} failed because of {cause}The backend said: {error!r}"
