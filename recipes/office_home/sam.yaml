extends: erm.yaml
method: sam
output_dir: runs/office_home-sam
