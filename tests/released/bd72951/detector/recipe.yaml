# Trained with hf_dgsam 0.1.0.
model_name_or_path: detector_base
dataset_name: boxes/boxes.jsonl
test_domain:
- field2
output_dir: detector
max_steps: 3
learning_rate: 0.003
save_strategy: 'no'
use_cpu: true
per_domain_batch_size: 2
task: detection
method: dgsam
method_kwargs:
  scale: paper
  shuffle: true
  reuse_gradients: true
  sync_perturbation: false
averaging: none
rho: 0.05
seed: 42
freeze_batchnorm: false
image_size: 32
