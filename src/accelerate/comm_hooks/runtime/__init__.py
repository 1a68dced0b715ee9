"""
Moves bytes between ranks, and schedules that work. This package knows nothing of compression formats, or of how a
model is trained.

A *job* is a generator that starts a collective, yields an object to `wait` on (such as a `torch.distributed.Work`),
and is resumed once the collective has finished. It may do that several times. Writing communication as jobs lets
several of DDP's gradient buckets be in flight at once, while every rank still starts its collectives in the same
order.

Start reading at `executor.py`, which runs jobs, and at `transport.py`, which starts the collectives. The other modules
are helpers:

- Process groups and machines: `topology.py`, `subgroups.py` and `gloo.py`.
- Comparing the ranks: `agreement.py` for settings, and `digests.py` for tensors.
- Working with a GPU without waiting for it: `clock.py`, `buffers.py` and `batched.py`.
- Telling the user: `stats.py`, `notices.py` and `peer_failures.py`.
- Saving state that is spread over the ranks: `state_server.py` and `plain_data.py`.
- Exiting: `lifetime.py`, `exit_status.py` and `stuck_ranks.py`.
- Reaching into torch: `optimizers.py`, and the private names in `torch_internals.py` and `recorder_internals.py`.
"""
