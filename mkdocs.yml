# `make docs` copies the pages, and the files that they link to, into `docs_dir`.
site_name: npujax
docs_dir: runs/manual
site_dir: runs/site
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            members_order: alphabetical
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false

nav:
  - Home: README.md
  - In JAX:
      - docs/api.md
      - docs/transformer.md
      - docs/layers.md
      - docs/optimizers.md
      - docs/fine-tuning.md
      - docs/inference.md
      - docs/mhc.md
      - docs/sharding.md
      - docs/low-precision.md
  - From Ascend:
      - docs/to-jax.md
      - docs/porting.md
      - docs/operators.md
      - docs/torch.md
      - docs/torch-checks.md
      - docs/vllm.md
  - docs/reference.md
  - The project:
      - docs/examples.md
      - docs/speed.md
      - docs/gpu.md
      - docs/development.md
      - docs/adding-an-operator.md
      - CHANGELOG.md
