extends: erm.yaml
method: sam
output_dir: runs/terra_incognita-sam
