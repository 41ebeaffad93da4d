site_name: hf_dgsam
site_description: Train a Hugging Face model for a domain that it will never see in training.
strict: true
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}

nav:
  - Start: index.md
  - Get a model:
      - From a folder to a pushed model: fit.md
      - Load your own data: data.md
      - Use arrays, signals or boxes: arrays-and-boxes.md
      - Predict masks: masks.md
      - Tag words: tags.md
      - Classify sound: sound.md
      - Move a Trainer script: from-trainer.md
      - Start from a pretrained model: fine-tuning.md
      - Use many devices: devices.md
  - Judge it:
      - Read scores and mistakes: scoring.md
      - Compare methods: sweeps.md
      - Measure sharpness: sharpness.md
  - Use it:
      - From a fitted model to a running site: new-site.md
      - Push it, score it and predict: hub.md
      - Sharing and privacy: privacy.md
  - Know what to expect:
      - Results: results.md
      - Time and memory: benchmarks.md
  - Extend it:
      - A task of your own: own-task.md
      - A method of your own: own-method.md
      - Architecture: architecture.md
  - Look up:
      - Methods: methods.md
      - Configuration: configuration.md
      - API: api.md
