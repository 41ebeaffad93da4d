# Our own settings, not the paper's.
extends: [../vit.yaml, data.yaml]
output_dir: runs/domain_net-vit-dgsam
