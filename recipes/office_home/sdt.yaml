extends: [../protocol.yaml, data.yaml, ../sdt.yaml]
max_steps: 8000
output_dir: runs/office_home-sdt
