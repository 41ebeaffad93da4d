site_name: hf_dgsam
site_description: Train a Hugging Face model for a site that it will never see in training.
strict: true
validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, unrecognized_links: warn}

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy]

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
            heading_level: 4
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}

nav:
  - Start: index.md
  - Your data: data.md
  - Other inputs and labels: other-data.md
  - Fit a model: fit.md
  - Predict, adapt and serve: new-site.md
  - Scores and mistakes: scoring.md
  - Sharing and privacy: privacy.md
  - DGTrainer and devices: trainer.md
  - Methods, sweeps and sharpness: methods.md
  - Results: results.md
  - Reference: reference.md
  - Extending it: extending.md
