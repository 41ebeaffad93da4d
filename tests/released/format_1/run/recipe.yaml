# Trained with hf_dgsam 0.1.0.
model_name_or_path: base
dataset_name: pictures.zip
test_domain:
- photo
output_dir: run
per_device_train_batch_size: 6
max_steps: 4
learning_rate: 0.01
save_steps: 2
use_cpu: true
rho: 0.1
averaging: swa
method: dgsam
method_kwargs:
  scale: paper
  shuffle: true
  reuse_gradients: true
  sync_perturbation: false
averaging_kwargs:
  start: 0.125
  threshold: 0.0
seed: 42
per_domain_batch_size: 2
freeze_batchnorm: false
image_size: 32
