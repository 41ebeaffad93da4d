# From the probe, DGSAM on the last two blocks, with averaging. These settings have not been tuned.
extends: probe.yaml
trainable: last:2
method: dgsam
rho: auto
averaging: swa
learning_rate: 2e-5
max_steps: 500
