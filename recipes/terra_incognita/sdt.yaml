extends: [../protocol.yaml, data.yaml, ../sdt.yaml]
max_steps: 15000
averaging_kwargs: {start: 10000}
output_dir: runs/terra_incognita-sdt
