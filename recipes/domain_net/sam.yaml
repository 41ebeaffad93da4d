extends: erm.yaml
method: sam
output_dir: runs/domain_net-sam
