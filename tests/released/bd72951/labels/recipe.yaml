# Trained with hf_dgsam 0.1.0.
model_name_or_path: text_base
dataset_name: reviews.csv
test_domain:
- toy
output_dir: labels
max_steps: 3
learning_rate: 0.003
save_strategy: 'no'
use_cpu: true
per_domain_batch_size: 2
choose_thresholds: true
label_column: tags
task: multi_label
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
