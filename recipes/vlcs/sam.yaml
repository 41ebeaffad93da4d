extends: erm.yaml
method: sam
output_dir: runs/vlcs-sam
