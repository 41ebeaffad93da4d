extends: [../protocol.yaml, data.yaml]
method: erm
output_dir: runs/pacs-erm
