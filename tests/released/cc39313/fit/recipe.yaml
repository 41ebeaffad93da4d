# Trained with hf_dgsam 0.1.0.
model_name_or_path: base
dataset_name: sources.csv
test_domain:
- York
output_dir: fit
save_strategy: 'no'
seed: 0
use_cpu: true
domain_column: ward
head_init: probe
trainable: none
positive_class: sick
probe_penalty: 0.01
pooling: auto
sort_by_length: true
temperature: 1.43
thresholds:
  sick: 0.2542562335729599
label_column: finding
text_column: note
task: classification
validation_fraction: 0
method: erm
averaging: none
per_domain_batch_size: 16
freeze_batchnorm: false
