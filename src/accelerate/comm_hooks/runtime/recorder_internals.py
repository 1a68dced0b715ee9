"""Reads torch's flight recorder, which lists the collectives that this rank has started."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch

from .torch_internals import all_groups, backends_of


# A test holds this list to the code below. This module does without any name that a release of torch lacks.
_OPTIONAL_NAMES = attrgetter("_C._distributed_c10d._dump_fr_trace_json", "_C._distributed_c10d._dump_nccl_trace_json")


def _recorders() -> list[Callable[[bool, bool], bytes]]:
    """gloo and the old NCCL backend have one recorder each. From torch 2.16 on, any other is found by its name."""
    c10d, found = torch._C._distributed_c10d, []
    with suppress(AttributeError):
        found.append(c10d._dump_nccl_trace_json)  # type: ignore[attr-defined]
    with suppress(AttributeError, RuntimeError):
        found.append(dump := c10d._dump_fr_trace_json)  # type: ignore[attr-defined]
        names = {backend.name() for group in all_groups() for backend in backends_of(group).values()}
        found += [partial(dump, backend=name) for name in names - {"gloo"}]
    return found


def has_unfinished_collective(is_sure: bool) -> bool:
    """
    Whether this rank has started a collective that has not finished.

    Args:
        is_sure: Whether to read the list of collectives, which takes torch 2.13 some 50 ms. Otherwise only two
            counters are compared, and they also differ if gloo's last two collectives finished out of order.
    """
    for dump in _recorders():
        # Older releases take no `backend`.
        with suppress(TypeError, RuntimeError):
            groups = json.loads(dump(False, True)).get("pg_status", {}).values()
            if any(each["last_enqueued_collective"] != each["last_completed_collective"] for each in groups):
                if not is_sure:
                    return True
                entries = json.loads(dump(True, True)).get("entries", ())
                if any(not entry["retired"] and not entry["is_p2p"] for entry in entries):
                    return True
    return False
