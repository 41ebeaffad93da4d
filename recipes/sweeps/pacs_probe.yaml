# A probe of DINOv2-small on PACS. Its folds and seeds share one set of features.
output_dir: runs/pacs_probe
recipe:
  extends: ../fine_tuning/probe.yaml
  dataset_name: pacs
methods:
  probe: {head_init: probe}
seeds: [0, 1, 2]
