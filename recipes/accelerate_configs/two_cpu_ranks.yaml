# MULTI_GPU is what makes Accelerate start several processes. On a machine with a GPU, also pass --use_cpu true
# to the training command.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
