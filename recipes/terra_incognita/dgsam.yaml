extends: [../protocol.yaml, data.yaml]
method: dgsam
rho: 0.05
learning_rate: 1e-5
head_dropout: 0.2
weight_decay: 1e-6
output_dir: runs/terra_incognita-dgsam
