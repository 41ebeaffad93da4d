extends: ../pacs/dgsam.yaml
averaging: swad
load_best_model_at_end: false
output_dir: runs/pacs-dgsam-swad
