# What `hf-dgsam fit` tries, cheapest first. To change it, copy this file and give the copy as --ladder.
# Each candidate is a name and the fields of a recipe. Every model here is under the Apache 2.0 or the MIT licence.

# By kind of data, a small model that is always trained. The time sets the length of its runs, up to these epochs.
training:
  image:  # arrays too. Its size, crop, turns and flips are chosen from the data.
    <<: &averaged {method: erm, averaging: swa, averaging_kwargs: {start: 0.6}, weight_decay: 0.05}
    model_name_or_path: timm/resnet18.a1_in1k
    num_train_epochs: 80
    per_device_train_batch_size: 32
    learning_rate: 1e-3
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 20
    freeze_batchnorm: false
    random_color: false
    random_stain: true
  text:
    <<: *averaged
    model_name_or_path: intfloat/e5-small-v2
    num_train_epochs: 4
    per_device_train_batch_size: 16
    domains_per_step: 2
    trainable: last:12  # all but the embeddings
    head_init: probe  # on the probes' sample
    probe_penalty: 0.3
    learning_rate: 1e-4
    head_learning_rate: 1e-3
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 0.05
  audio:
    <<: *averaged
    model_name_or_path: openai/whisper-tiny
    num_train_epochs: 20
    per_device_train_batch_size: 16
    learning_rate: 1e-4
    head_learning_rate: 1e-3
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 20
  token_classification:
    <<: *averaged
    model_name_or_path: intfloat/e5-small-v2
    num_train_epochs: 5
    per_device_train_batch_size: 16
    domains_per_step: 2
    trainable: last:12
    learning_rate: 2e-4
    head_learning_rate: 3e-3
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 20
  segmentation:
    <<: *averaged
    model_name_or_path: timm/resnet18.a1_in1k
    image_size: 128  # or more, if there is time
    num_train_epochs: 60
    per_device_train_batch_size: 8
    learning_rate: 5e-4
    head_learning_rate: 2e-3
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 20
    freeze_batchnorm: false
  detection:
    <<: *averaged
    model_name_or_path: facebook/detr-resnet-50
    num_train_epochs: 100
    per_device_train_batch_size: 8
    learning_rate: 2e-5
    head_learning_rate: 1e-3
    max_grad_norm: 0.1
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 20
training_of_given_models:  # with --models, the first takes the small model's place, at rates that suit most models
  trainable: all
  learning_rate: 5e-5
  head_learning_rate: 1e-3
variations:  # each on top of that recipe, in the same time
  dgsam: {method: dgsam, method_start: 0.6, rho: auto, method_kwargs: {scale: mean}}
  sdt: {method: sdt}
  larger images: {image_size: 224}
  strong colour jitter: {random_color: true}

models:
  image: [facebook/dinov2-small, facebook/dinov2-base]
  text:
    - intfloat/e5-small-v2
    - sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    - sentence-transformers/all-mpnet-base-v2
  audio: [openai/whisper-tiny, openai/whisper-base]
gpu_models:  # these follow, if there is a GPU
  image: [facebook/dinov2-large]
  text: [FacebookAI/xlm-roberta-base]

probes:  # each on every model
  probe: {}
  # Rows of the same domains choose a weak penalty, which may not suit another domain.
  firm probe: {probe_penalty: 0.1}

tuning:  # each from the best probe
  erm, last 2 blocks: &top
    method: erm
    trainable: last:2
    max_steps: 150
    per_domain_batch_size: 8
    learning_rate: 1e-4
    lr_scheduler_type: constant
    averaging: swa
  dgsam, last 2 blocks: {<<: *top, method: dgsam, rho: auto}
  sdt, last 2 blocks: {<<: *top, method: sdt, max_steps: 240}
  erm, all blocks: &all
    <<: *top
    trainable: all
    max_steps: 600
    per_domain_batch_size: 16
    learning_rate: 3e-5
    layer_decay: 0.8
  dgsam, all blocks: {<<: *all, method: dgsam, rho: auto}
  sdt, all blocks: {<<: *all, method: sdt, max_steps: 960}

finishing:  # each on top of the best tuned candidate's recipe
  interpolated: {interpolate: 0.5}
