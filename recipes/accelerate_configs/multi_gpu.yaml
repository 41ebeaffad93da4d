# Set num_processes to the number of GPUs, here or with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 4
gpu_ids: all
mixed_precision: bf16
