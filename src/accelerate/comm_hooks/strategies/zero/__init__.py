"""The sharded optimizer, on top of DDP: each rank keeps the state of, and steps, a shard of every parameter."""
