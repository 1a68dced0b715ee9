- title: Getting started with DDP communication hooks
  sections:
  - local: comm_hooks/first_run
    title: A first run on one machine
  - local: comm_hooks/two_machines
    title: A run on two machines
  - local: comm_hooks/guide
    title: Choosing a setting
  - local: comm_hooks/troubleshooting
    title: When something goes wrong
- title: Features
  sections:
  - local: comm_hooks/settings
    title: Setting a hook
  - local: comm_hooks/measuring
    title: The communication report
  - local: comm_hooks/comm_bench
    title: Comparing hooks with comm-bench
  - local: comm_hooks/statistics
    title: Statistics
  - local: comm_hooks/quantization
    title: The INT hooks
  - local: comm_hooks/auto
    title: The auto hook
  - local: comm_hooks/power_sgd
    title: PowerSGD
  - local: comm_hooks/local_steps
    title: Local steps
  - local: comm_hooks/machines
    title: Several ranks on each machine
  - local: comm_hooks/fsdp2
    title: FSDP2 and HSDP
  - local: comm_hooks/sharded_optimizer
    title: The sharded optimizer
  - local: comm_hooks/checkpoints
    title: Checkpoints
  - local: comm_hooks/attach
    title: Without an Accelerator
  - local: comm_hooks/gpus
    title: GPUs
- title: Reference
  sections:
  - local: comm_hooks/reference
    title: Settings, hooks and options
  - local: comm_hooks/messages
    title: Messages
  - local: comm_hooks/limits
    title: Limits
  - local: comm_hooks/benchmarks
    title: Benchmarks
  - local: comm_hooks/migrating
    title: Other tools, and going back
- title: For maintainers
  sections:
  - local: comm_hooks/wire_format
    title: The wire format
  - local: comm_hooks/checkpoint_format
    title: The checkpoint format
  - local: comm_hooks/gpu_design
    title: The design for GPUs
