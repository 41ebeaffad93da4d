extends: [../protocol.yaml, data.yaml]
method: erm
output_dir: runs/office_home-erm
