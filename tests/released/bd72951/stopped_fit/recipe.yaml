# Trained with hf_dgsam 0.1.0.
model_name_or_path: base
dataset_name: pictures.zip
output_dir: stopped_fit
save_strategy: 'no'
seed: 0
use_cpu: true
head_init: probe
trainable: none
probe_penalty: 0.1
validation_fraction: 0
skip_domain:
- photo
method: erm
averaging: none
per_domain_batch_size: 16
freeze_batchnorm: false
image_size: 32
