# Trained with hf_dgsam 0.1.0.
model_name_or_path: base
dataset_name: bands.zip
test_domain:
- site2
output_dir: arrays
max_steps: 3
learning_rate: 0.003
save_strategy: 'no'
use_cpu: true
per_domain_batch_size: 2
validation_fraction: 0.25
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
