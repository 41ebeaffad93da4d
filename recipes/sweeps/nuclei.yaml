# The table of masks in docs/results.md.
recipe:
  dataset_name: shifts_data/nuclei
  model_name_or_path: timm/resnet18.a1_in1k
  image_size: 128
  max_steps: 120
  per_domain_batch_size: 3
  per_device_eval_batch_size: 16
  learning_rate: 5e-4
  head_learning_rate: 2e-3
  weight_decay: 0.05
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 20
  freeze_batchnorm: false
  normalize_by_domain: false
  batchnorm_batches: 10
  averaging: swa
  averaging_kwargs: {start: 0.6}
  validation_fraction: 0.03
  save_strategy: "no"
methods: [erm]
seeds: [0]
