# On each host, add --machine_rank N and --main_process_ip with the address of host 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8  # over all hosts
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
mixed_precision: bf16
