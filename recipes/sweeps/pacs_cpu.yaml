# All of PACS, at a scale that two CPU cores can manage.
output_dir: runs/pacs_cpu
recipe:
  extends: ../protocol.yaml
  model_name_or_path: timm/resnet18.a1_in1k
  dataset_name: pacs
  image_size: 64
  per_domain_batch_size: 16
  learning_rate: 2e-4
  max_steps: 300
  bf16: true
  dataloader_num_workers: 0
  dataloader_persistent_workers: false
  # Each run gives two rows: its best checkpoint on validation, and its average.
  load_best_model_at_end: false
  averaging: swa
  averaging_kwargs: {start: 0.5}
methods:
  erm:
  sam:
    grid: {rho: [0.05]}
  dgsam:
    grid: {rho: [0.02, 0.05]}
  sdt:
    method_kwargs: {sampling: paper}
    # 1.6 times the others' updates, like the paper's 8,000 against 5,000.
    max_steps: 480
    eval_steps: 160
    save_steps: 160
seeds: [0, 1]
keep_weights: true
