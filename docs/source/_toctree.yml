- title: DDP communication hooks
  sections:
  - local: comm_hooks/measuring
    title: Is it the network?
  - local: comm_hooks/comm_bench
    title: Comparing hooks
  - local: comm_hooks/guide
    title: Choosing a hook
  - local: comm_hooks/settings
    title: Setting a hook
  - local: comm_hooks/attach
    title: Without an Accelerator
  - local: comm_hooks/statistics
    title: What a hook reports
  - local: comm_hooks/quantization
    title: The INT hooks
  - local: comm_hooks/auto
    title: The hook auto
  - local: comm_hooks/power_sgd
    title: PowerSGD
  - local: comm_hooks/two_machines
    title: A first run on two machines
  - local: comm_hooks/machines
    title: Several machines
  - local: comm_hooks/gpus
    title: GPUs
  - local: comm_hooks/sharded_optimizer
    title: The sharded optimizer
  - local: comm_hooks/fsdp2
    title: FSDP2 and HSDP
  - local: comm_hooks/local_steps
    title: Local steps
  - local: comm_hooks/checkpoints
    title: Checkpoints
  - local: comm_hooks/reference
    title: Reference
  - local: comm_hooks/benchmarks
    title: Benchmarks
  - local: comm_hooks/wire_format
    title: The wire format
  - local: comm_hooks/limits
    title: Limits
  - local: comm_hooks/migrating
    title: Other tools, and going back
