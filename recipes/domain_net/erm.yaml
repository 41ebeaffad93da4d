extends: [../protocol.yaml, data.yaml]
method: erm
output_dir: runs/domain_net-erm
