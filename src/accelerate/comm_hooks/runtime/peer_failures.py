"""Tells an error that another rank has caused from one of this rank's own, and lets a feature name that rank."""

import re
from collections.abc import Callable

import torch.distributed as dist


# gloo's errors have no class of their own, but they name the source file that raised them.
_FROM_BACKEND = re.compile(r"gloo/transport|NCCL (error|communicator)")
# Each is told of every failed exchange, and returns an indented line for each rank that is missing, or no text.
explainers: list[Callable[[BaseException], str]] = []


def is_caused_by_peer(error: BaseException) -> bool:
    """Whether the backend has raised `error` because another rank has gone, or has not arrived in time."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and _FROM_BACKEND.search(str(error)) is not None
    )


def describe_failure(what: str, rank: int, error: BaseException, asks_peers: bool) -> str:
    """
    The message for an `error` that `rank` has met in `what`.

    Args:
        asks_peers: Whether to find out which ranks are missing, which can take some seconds.
    """
    missing = "".join(explain(error) for explain in explainers) if asks_peers else ""
    if not is_caused_by_peer(error):
        return f"{what} failed on rank {rank}: {error!r}"
    cause = f"other ranks:\n{missing}\n" if missing else "another rank. "
    return f"{what} failed because of {cause}The backend said: {error!r}"
