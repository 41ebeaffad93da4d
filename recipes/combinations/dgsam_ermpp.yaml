# The DGSAM paper does not say which parts of ERM++ it uses. This has all but the automatic choice of length.
extends: ../pacs/dgsam.yaml
model_name_or_path: timm/resnet50.ram_in1k
freeze_batchnorm: false
normalize_by_domain: false
warm_start_steps: 500
averaging: swa
averaging_kwargs: {start: 599}
validation_fraction: 0
eval_strategy: "no"
load_best_model_at_end: false
output_dir: runs/pacs-dgsam-ermpp
