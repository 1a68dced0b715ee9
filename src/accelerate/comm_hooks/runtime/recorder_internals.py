"""Reads torch's private records of the collectives that this rank has started: a counter and the flight recorder."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch

from .torch_internals import all_groups, backends_of


# The private names that this module uses. A test checks this list against the code below. The names are optional: the
# module skips any that a version of torch lacks.
_OPTIONAL_NAMES = attrgetter(
    "_C._distributed_c10d._dump_fr_trace_json",
    "_C._distributed_c10d._dump_nccl_trace_json",
    "distributed.ProcessGroup._get_sequence_number_for_group",
)


def _recorders() -> list[Callable[[bool, bool], bytes]]:
    """
    Returns a function for each of torch's flight recorders (logs of the collectives that this rank has started) that
    this version of torch has.

    Each function dumps its log as JSON. Its two flags say whether to list the single collectives, and whether to list
    only the unfinished ones.

    gloo and the older NCCL backend each have a recorder with its own function. From torch 2.16 on, the recorder of any
    other backend is selected by the backend's name.
    """
    c10d, found = torch._C._distributed_c10d, []
    with suppress(AttributeError):
        found.append(c10d._dump_nccl_trace_json)  # type: ignore[attr-defined]
    with suppress(AttributeError, RuntimeError):
        found.append(dump := c10d._dump_fr_trace_json)  # type: ignore[attr-defined]
        names = {backend.name() for group in all_groups() for backend in backends_of(group).values()}
        found += [partial(dump, backend=name) for name in names - {"gloo"}]
    return found


def has_unfinished_collective(thorough: bool) -> bool:
    """
    Returns whether torch's flight recorder (its log of collectives) shows a collective that this rank has started and
    that has not finished. Returns `False` if no such log can be read.

    Args:
        thorough: Whether to confirm the answer in the full list of collectives, which takes about 50 ms on torch 2.13.
            Otherwise only the numbers of the last started and the last completed collective are compared. That can
            wrongly give `True`, if gloo's last two collectives have finished out of order.
    """
    for dump in _recorders():
        # On older versions of torch, the dump function takes no argument `backend`, and raises.
        with suppress(TypeError, RuntimeError):
            groups = json.loads(dump(False, True)).get("pg_status", {}).values()
            if any(each["last_enqueued_collective"] != each["last_completed_collective"] for each in groups):
                if not thorough:
                    return True
                entries = json.loads(dump(True, True)).get("entries", ())
                if any(not entry["retired"] and not entry["is_p2p"] for entry in entries):
                    return True
    return False


def collectives_started() -> int:
    """Returns a counter that grows whenever this rank starts a collective on a process group that torch knows."""
    count = 0
    for group in all_groups():
        with suppress(AttributeError, RuntimeError):
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
