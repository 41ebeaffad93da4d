# What `hf-dgsam fit` tries, cheapest first. To change it, copy this file and give the copy as --ladder.
# Each candidate is a name and the fields of a recipe. Every model here is under the Apache 2.0 or the MIT licence.

models:
  image: [facebook/dinov2-small, facebook/dinov2-base]
  text:
    - intfloat/e5-small-v2
    - sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    - sentence-transformers/all-mpnet-base-v2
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
