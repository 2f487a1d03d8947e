site_name: functional_reparam
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false }
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - index.md
  - concepts.md
  - transforms.md
  - adapters.md
  - sharing.md
  - pruning.md
  - smaller.md
  - torch-func.md
  - training.md
  - writing-a-transform.md
  - checkpoints.md
  - file-format.md
  - from-torch.md
  - peft.md
  - distributed.md
  - sharp-edges.md
  - experiments.md
  - performance.md
  - changelog.md
  - architecture.md
  - api.md
