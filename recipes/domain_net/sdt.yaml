extends: [../protocol.yaml, data.yaml, ../sdt.yaml]
max_steps: 25000
averaging_kwargs: {start: 10000}
output_dir: runs/domain_net-sdt
