"""
Averagers, which decide what is sent for each bucket of gradients, and keep any state that a hook has between steps.

A *sync* is one backward pass in which the ranks average their gradients. A backward pass under `no_sync` is not a
sync. In each sync, an `Averager` gets the buckets one by one, and returns the jobs that average them. (A job is a
generator that starts collectives. See `runtime/`.)

Start reading at `base.py` for the interface, and then `codec.py` for the averager that most hooks use. The other
modules support the averagers:

- `bucket.py` says where each parameter's gradient lies in a bucket.
- `codec_policy.py` gives a tensor a more precise codec if the hook's codec would harm it. `lost_values.py` finds such
  tensors, and `exclusion.py` finds those that the user wants sent exactly.
- `error_sample.py` measures the error of the compression.
- `gradient_use.py` tracks whether the training loop has stepped on, kept or cleared the averaged gradients.
- `hook_state.py` defines how a hook's state is stored in a checkpoint.
"""
