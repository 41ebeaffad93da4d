# The table of sound in docs/results.md.
recipe:
  dataset_name: shifts_data/fsdd
  model_name_or_path: openai/whisper-tiny
  max_seconds: 1
  max_steps: 150
  per_domain_batch_size: 3
  per_device_eval_batch_size: 16
  learning_rate: 1e-4
  head_learning_rate: 1e-3
  weight_decay: 0.05
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 20
  averaging: swa
  averaging_kwargs: {start: 0.6}
  validation_fraction: 0.02
  save_strategy: "no"
methods: [erm]
seeds: [0]
