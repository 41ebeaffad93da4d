# The fixed part of `fit`'s recipes. Every model here is under the Apache 2.0 or the MIT licence.
# `larger` lists changes that cost more, in order. A fit makes as many as its budget has room for.

shared:
  method: erm
  lr_scheduler_type: constant_with_warmup  # so that a run can end at any update
  warmup_steps: 20
  weight_decay: 0.05

image:  # arrays too
  recipe:
    model_name_or_path: timm/resnet18.a1_in1k
    num_train_epochs: 80
    per_device_train_batch_size: 32
    learning_rate: 1e-3
    freeze_batchnorm: false
    random_color: false
    random_stain: true
    image_size: 64
    drop_last_stage: true
  larger:
    - {image_size: 96}
    - {image_size: 128, drop_last_stage: false}
    - {image_size: 160, model_name_or_path: timm/resnet50.a1_in1k, learning_rate: 5e-4}
    - {image_size: 224}
  probes: [facebook/dinov2-small, facebook/dinov2-base, facebook/dinov2-large]

text:
  recipe:
    model_name_or_path: intfloat/e5-small-v2
    num_train_epochs: 4
    per_device_train_batch_size: 16
    head_init: probe
    probe_penalty: 0.3
    drop_last_stage: true
    trainable: last:3
    learning_rate: 2e-4
    head_learning_rate: 1e-3
    warmup_steps: 10
    model_dropout: 0
  larger:
    - {drop_last_stage: false, trainable: "last:6"}
    - {trainable: "last:12", learning_rate: 1e-4, model_dropout: 0.1}
    - {model_name_or_path: intfloat/e5-base-v2, learning_rate: 4e-5}
  probes:
    - intfloat/e5-small-v2
    - sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    - sentence-transformers/all-mpnet-base-v2
    - FacebookAI/xlm-roberta-base

audio:
  recipe:
    model_name_or_path: openai/whisper-tiny
    num_train_epochs: 20
    per_device_train_batch_size: 16
    learning_rate: 1e-4
    head_learning_rate: 1e-3
  larger:
    - {model_name_or_path: openai/whisper-base}
  probes: [openai/whisper-tiny, openai/whisper-base]

token_classification:
  recipe:
    model_name_or_path: intfloat/e5-small-v2
    num_train_epochs: 5
    per_device_train_batch_size: 16
    trainable: last:12
    learning_rate: 2e-4
    head_learning_rate: 3e-3
    warmup_steps: 10
  larger:
    - {model_name_or_path: intfloat/e5-base-v2, learning_rate: 5e-5}

segmentation:
  recipe:
    model_name_or_path: timm/resnet18.a1_in1k
    num_train_epochs: 60
    per_device_train_batch_size: 8
    learning_rate: 5e-4
    head_learning_rate: 2e-3
    freeze_batchnorm: false
    image_size: 128
  larger:
    - {image_size: 224}
    - {model_name_or_path: timm/resnet50.a1_in1k}

detection:
  recipe:
    model_name_or_path: facebook/detr-resnet-50
    num_train_epochs: 100
    per_device_train_batch_size: 8
    learning_rate: 2e-5
    head_learning_rate: 1e-3
    max_grad_norm: 0.1

given_model:  # for the first of --models, at rates that suit most
  learning_rate: 5e-5
  head_learning_rate: 1e-3

challengers:  # each on top of the recipe, at its length
  DGSAM: {method: dgsam, method_start: 0.6, rho: auto, method_kwargs: {scale: mean}}
  SDT: {method: sdt}
