site_name: aiordma
site_dir: build/site
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: source
            merge_init_into_class: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - choosing.md
  - guide.md
  - glossary.md
  - weights.md
  - frameworks.md
  - rpc.md
  - objects.md
  - files.md
  - pipeline.md
  - integrations.md
  - memory.md
  - rdma.md
  - tcp.md
  - containers.md
  - api.md
  - reference.md
  - design.md
  - robustness.md
  - wire-format.md
  - performance.md
  - development.md
