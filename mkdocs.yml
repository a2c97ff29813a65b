site_name: worldnets
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - Models: [layers.md, spaces.md, world-model.md, presets.md, choosing.md, extending.md, dreamer4.md]
  - Data: [replay.md, data.md]
  - Training: [evaluation.md, agent.md, planning.md, toolkit.md, saving.md, performance.md]
  - Background: [architecture.md, migration.md]
  - Reference:
      - api/top.md
      - api/spaces.md
      - api/presets.md
      - api/dynamics.md
      - api/objectives.md
      - api/distributions.md
      - api/dreamer4.md
      - api/replay.md
      - api/evaluation.md
      - api/training.md
      - api/io.md
      - api/functional.md

validation:
  links:
    not_found: info # pages also link to source files; tests/test_docs.py checks every link
    anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/api/docstrings.py]
            docstring_style: null
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
