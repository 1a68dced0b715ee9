"""
All-reduce, reduce-scatter and all-gather that send encoded values. They need a process group, and no model.

A collective works on a *flat tensor*, such as one of DDP's buckets, in which several tensors lie one after the other.
These words are used throughout:

- A *segment* is one of those tensors, described by its offset and shape (`segment.py`).
- A *tile* is a rectangular block of a segment, which a codec encodes on its own (`codecs/tiles.py`).
- A *shard* is the part of the values that one rank *owns*. The owner computes the average of its shard in a
  reduce-scatter, and sends its shard to the others in an all-gather.
- A *job* is a generator that yields each transfer that it starts. A collective does its work by returning jobs, which
  the caller runs (`runtime/executor.py`).
- A *node* is a machine. A *rail* is the ranks that have the same local rank, one on each node.

Start reading at `base.py` for the interface, and at `selection.py`, which chooses among the implementations:

- `cast.py` uses the backend's own all-reduce, for plain floating-point types.
- `encoded.py` works with any codec. `plan.py` assigns its tiles to the ranks, and `exchange.py` moves them.
- `hierarchical.py` averages within each machine first, and then between the machines.
- `scaled.py` wraps the last two for a codec of narrow range, such as float16.
"""
