# From a probe, DGSAM on all of ViT-B/16, the lower blocks more slowly, with averaging. It wants a GPU, and is not tuned.
extends: dinov2.yaml
model_name_or_path: google/vit-base-patch16-224
trainable: all
layer_decay: 0.75
learning_rate: 5e-5
fp16: true
