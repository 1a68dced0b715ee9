distributed_type: MULTI_CPU
use_cpu: true
num_processes: 2
main_process_port: 0
ddp_config:
  ddp_comm_hook: int4
