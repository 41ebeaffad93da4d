extends: ../pacs/dgsam.yaml
objective: coral
output_dir: runs/pacs-dgsam-coral
