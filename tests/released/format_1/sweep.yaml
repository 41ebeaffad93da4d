output_dir: sweep
recipe:
  model_name_or_path: base
  dataset_name: pictures.zip
  per_domain_batch_size: 2
  max_steps: 4
  eval_strategy: steps
  eval_steps: 2
  save_steps: 2
  weight_decay: 0
  use_cpu: true
methods:
  erm:
  dgsam: {averaging: swa, grid: {rho: [0.1], method_kwargs.scale: [mean]}}
  coral: {method: erm, objective: coral}
test_domains: [photo]
random: {learning_rate: {log_uniform: [1e-3, 1e-2]}}
trials: 1
