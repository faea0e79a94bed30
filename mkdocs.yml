site_name: stable_state
site_description: Optimizer state and loop carries that keep their types, and half-precision training, for JAX
strict: true
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home: index.md
  - tutorial.md
  - Training:
      - precision.md
      - memory.md
      - scale.md
      - recipes.md
      - optimizers.md
      - state.md
      - integrations.md
  - Types:
      - loops.md
      - debugging.md
      - testing.md
      - cast-rules.md
  - Reference:
      - api.md
      - performance.md
      - upgrading.md
      - contributing.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
