# The table of tags in docs/results.md.
recipe:
  dataset_name: shifts_data/ewt
  model_name_or_path: intfloat/e5-small-v2
  trainable: last:12
  max_steps: 250
  per_domain_batch_size: 8
  domains_per_step: 2
  per_device_eval_batch_size: 16
  sort_by_length: true
  learning_rate: 2e-4
  head_learning_rate: 3e-3
  weight_decay: 0.05
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 20
  averaging: swa
  averaging_kwargs: {start: 0.6}
  validation_fraction: 0.01
  max_held_out_rows: 800
  save_strategy: "no"
methods: [erm]
seeds: [0]
