extends: [../protocol.yaml, data.yaml]
method: dgsam
rho: 0.03
learning_rate: 1e-5
head_dropout: 0.5
weight_decay: 1e-4
output_dir: runs/vlcs-dgsam
