# `make docs` builds the manual into build/site, and fails on a broken link or anchor.
site_name: Roundel
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/site_hooks.py]
watch: [README.md, python/roundel, include]

# Paths start at the repository's root. A pattern stands for the pages that are not named before it.
nav:
  - Home: README.md
  - Guides:
      - docs/guide/language-models.md
      - docs/guide/calibration.md
      - docs/guide/finetuning.md
      - docs/guide/int8.md
      - docs/guide/training.md
      - docs/guide/optimizers.md
      - docs/guide/distributed.md
      - docs/guide/tensors.md
      - docs/guide/*.md
  - Reference:
      - docs/reference/python-api.md
      - docs/reference/torch-api.md
      - docs/reference/c-api.md
      - docs/reference/*.md
  - Migrating:
      - docs/migrating/*.md
      - CHANGELOG.md
  - Internals:
      - docs/internals/*.md
      - CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The default fonts come from a third party.
  features: [content.code.copy, navigation.sections, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # The sources are enough, so nothing has to be built.
            # The optimizers take their shared arguments as **options.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!extra_(repr|state)$", "!^(to|from)_dict$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            separate_signature: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
