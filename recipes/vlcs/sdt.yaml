extends: [../protocol.yaml, data.yaml, ../sdt.yaml]
max_steps: 2000
output_dir: runs/vlcs-sdt
