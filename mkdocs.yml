site_name: diffhci
strict: true
use_directory_urls: false  # so that site/index.html opens with no server
theme:
  name: readthedocs
  highlightjs: false  # it would load from the network
hooks: [docs/hooks.py]
exclude_docs: "*.py*"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options: {returns_multiple_items: false}
            extensions: [docs/signatures.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - index.md
  - Tutorials:
      - tutorials/first-steps.md
      - tutorials/bayesian-fit.md
      - tutorials/psf-calibration.md
      - tutorials/orbit-analysis.md
      - tutorials/differentiating.md
  - Guides:
      - methods.md
      - coming-from.md
      - extending.md
  - One epoch:
      - reading.md
      - reduce.md
      - flip.md
      - sequences.md
      - discs.md
      - calibration-errors.md
      - learned.md
      - interferometry.md
      - nulling.md
      - limits.md
      - masses.md
      - instruments.md
      - experiments.md
  - Many epochs:
      - search.md
      - orbits.md
      - system.md
      - survey.md
  - Reference:
      - conventions.md
      - files.md
      - tables.md
      - commands.md
      - api.md
      - architecture.md
      - internals.md
  - Measured:
      - validation.md
      - benchmark.md
      - gpu.md
