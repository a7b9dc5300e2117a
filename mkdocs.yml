site_name: jarp-eqx
site_description: Declare once which parts of a JAX PyTree are arrays and which are metadata.

nav:
  - Getting started: index.md
  - Declare:
      - fields.md
      - types.md
      - choosing.md
  - Train:
      - training.md
      - calls.md
      - devices.md
  - Fit and sample: fitting.md
  - Loop: loops.md
  - Look inside: contexts.md
  - Save: saving.md
  - Notebooks:
      - notebooks/training.ipynb
      - notebooks/global_fit.ipynb
      - notebooks/spectra.ipynb
      - notebooks/ode_fit.ipynb
      - notebooks/spring_mesh.ipynb
      - notebooks/control_flow.ipynb
  - Reference:
      - migration.md
      - limits.md
      - performance.md
      - architecture.md
      - api.md
      - changelog.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Light theme }

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  anchors: warn

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: true
      allow_errors: false
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
