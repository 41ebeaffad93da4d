# The papers' PACS comparison at full scale, without their search. It needs GPUs.
output_dir: runs/pacs_papers
methods:
  erm: {extends: ../pacs/erm.yaml}
  sam: {extends: ../pacs/sam.yaml}
  dgsam: {extends: ../pacs/dgsam.yaml}
  sdt: {extends: ../pacs/sdt.yaml}
seeds: [0, 1, 2]
