"""
Connects a hook to a `DistributedDataParallel` model: takes DDP's buckets to an averager (the hook's algorithm), and
hands the averages back.

Start reading at `handle.py`, which installs the hook. Then read `bucket_hook.py`, which lists the stages that each
bucket goes through, and `pipeline.py`, which overlaps the buckets' communication with the backward pass.

The other modules each handle one concern:

- Setting up: `arguments.py`, `start_up.py`, `parameters.py` and `registration.py`.
- Keeping a lossy hook correct: `earlier_averages.py` under gradient accumulation, `masks.py` for masked gradients, and
  `fp16_wrapper.py` for a user's hook in float16.
- Watching a model: `observer.py` measures plain DDP, and `bypass.py` warns if training skips the hook.
- `plain.py` is a fast path for steps without compression.
"""
