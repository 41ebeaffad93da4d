extends: ../pacs/dgsam.yaml
objective: mixup
output_dir: runs/pacs-dgsam-mixup
