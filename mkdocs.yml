site_name: sb3_rvs
site_description: Offline reinforcement learning for Stable-Baselines3
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [sb3_rvs, CHANGELOG.md]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

extra_css: [extra.css]

# The reader's browser loads MathJax. The build itself needs no network.
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@4/tex-chtml.js

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # static analysis only, so the build does not import torch
            docstring_style: sphinx
            docstring_options: {warnings: false} # docstrings describe the parameters of base classes and **kwargs too
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - getting-started.md
      - install.md
      - choosing.md
      - algorithms/auto.md
  - Data:
      - data.md
      - tables.md
      - robot-data.md
      - large-data.md
      - exploration.md
  - Supervised learners:
      - algorithms/bc.md
      - algorithms/rvs.md
      - algorithms/atoms.md
      - algorithms/flow.md
      - algorithms/gcsl.md
  - Value-based learners:
      - Overview: algorithms/value-based.md
      - algorithms/discrete.md
      - algorithms/offline-td3.md
      - algorithms/td3-bc.md
      - algorithms/crr.md
      - algorithms/cql.md
      - algorithms/iql.md
      - algorithms/bcq.md
      - algorithms/rebrac.md
      - algorithms/onestep.md
  - Training:
      - training.md
      - vision.md
      - zoo.md
      - sweeps.md
  - After training:
      - evaluation.md
      - online.md
      - deployment.md
  - Environments:
      - tasks.md
      - goal-tasks.md
  - Reference:
      - api.md
      - results.md
      - speed.md
      - changelog.md
  - Development:
      - architecture.md
      - extending.md
