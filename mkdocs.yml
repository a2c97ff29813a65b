site_name: worldnets
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/

nav:
  - index.md
  - Start: [tutorial.md, robot.md, command.md, choosing.md, results.md]
  - Models: [world-model.md, presets.md, dreamer4.md, tdmpc2.md, jepa.md, direct.md, extending.md]
  - Parts: [layers.md, spaces.md, toolkit.md]
  - Data: [replay.md, data.md]
  - Use: [evaluation.md, planning.md, agent.md, saving.md, performance.md]
  - Project: [architecture.md, migration.md]
  - Reference:
      - api/top.md
      - api/spaces.md
      - api/presets.md
      - api/dynamics.md
      - api/objectives.md
      - api/distributions.md
      - api/dreamer4.md
      - api/families.md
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
