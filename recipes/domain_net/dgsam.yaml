extends: [../protocol.yaml, data.yaml]
method: dgsam
rho: 0.1
learning_rate: 2e-5
head_dropout: 0.5
weight_decay: 1e-4
output_dir: runs/domain_net-dgsam
