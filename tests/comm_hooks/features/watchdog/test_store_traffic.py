"""Many heartbeats in one process, on a real store."""

import time

import pytest
import torch.distributed as dist

from accelerate.comm_hooks.features.watchdog.connection import Connection
from accelerate.comm_hooks.features.watchdog.heartbeat import Heartbeat
from accelerate.comm_hooks.features.watchdog.roll_call import Beat, Findings, decode, find_missing


pytestmark = pytest.mark.slow


def test_of_64_ranks_that_ask_only_one_reads_every_beat(monkeypatch):
    server, readers = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []
    read_all = Heartbeat._read_all
    monkeypatch.setattr(Heartbeat, "_read_all", lambda self: (readers.append(self), read_all(self))[1])
    beats = [Beat(f"host{rank}", step=7, place="train.py, line 3", waits=rank != 40) for rank in range(64)]
    ranks = [Heartbeat(Connection("127.0.0.1", server.port, 20), r, 64, lambda r=r: beats[r]) for r in range(64)]
    expected = {"  rank 40 on host40 is busy after step 7 at train.py, line 3"}
    try:
        for each in ranks:
            each.listen_seconds = 3
        deadline = time.monotonic() + 60
        while (texts := {each.findings.text for each in ranks}) != expected and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for each in ranks:
            each.stop()
    assert texts == expected
    # Two readings for each roll call that has been claimed, and one roll call at a time.
    assert len(readers) <= 2 * sum(server.check([f"comm_hooks/watchdog/claim/{n}"]) for n in range(1, 30)) < 40


def test_findings_stay_short_however_many_are_missing():
    beats = {rank: Beat("host", step=7) for rank in range(1000)}
    assert find_missing(1, beats, beats, 1, ()).text.splitlines()[8:] == ["  and 992 more ranks"]


def test_a_rank_without_a_heartbeat_may_have_stock_accelerate():
    text = find_missing(1, {0: Beat(number=1)}, {0: Beat(number=2, waits=True)}, 1, (0, 1)).text
    assert text.startswith("  rank 1 has never reported") and "stock accelerate" in text


def test_a_peers_text_of_another_shape_is_ignored():
    assert decode(Findings, [3, "text", False]) == (3, "text", False)
    assert [decode(Findings, each) for each in (None, {}, [3], ["3", "text", False])] == [None] * 4
