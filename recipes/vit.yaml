# Our own settings, not tuned: the DGSAM paper gives none for ViT-B/16.
extends: protocol.yaml
model_name_or_path: google/vit-base-patch16-224
method: dgsam
rho: 0.05
learning_rate: 1e-5
bf16: true
