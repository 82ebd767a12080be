site_name: Lockstep
site_description: Data-parallel strategies for PyTorch Lightning
theme:
  name: readthedocs
  highlightjs: false # It would load scripts from another site.

hooks:
  - docs/site_hooks.py
exclude_docs: |
  site_hooks.py
  __pycache__/

nav:
  - Home: README.md
  - Getting started:
      - tutorial.md
      - switching.md
  - Guides:
      - exact-results.md
      - launching.md
      - checkpoints.md
      - other-strategies.md
      - sweeps.md
  - Reference:
      - options.md
      - api.md
      - performance.md
      - limits.md
      - security.md
      - CHANGELOG.md
  - For maintainers:
      - CONTRIBUTING.md
      - architecture.md
      - edge-cases.md
      - formats.md
      - benchmark.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [plugin]
          options:
            allow_inspection: false # The source is read and never imported, so the build needs no torch.
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
