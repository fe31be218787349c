site_name: celery-sagas
site_description: Business transactions on Celery that either complete or are undone
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
watch: [sagas]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to:
      - Write a saga:
          - choosing-options.md
          - providers.md
          - testing.md
          - shapes.md
          - processes.md
          - recipes.md
      - Add it to a project:
          - existing-projects.md
          - django.md
          - flask.md
          - fastapi.md
          - sqlalchemy.md
          - services.md
          - choreography.md
      - Run it:
          - checklist.md
          - deployment.md
          - deploys.md
          - operations.md
          - repairs.md
          - dashboard.md
      - troubleshooting.md
  - Reference:
      - reference.md
      - outcomes.md
      - celery-tasks.md
      - api.md
      - cli.md
      - http-api.md
      - glossary.md
  - Background:
      - performance.md
      - reliability.md
      - internals.md
      - storage.md
      - contributing.md
      - Changelog: repository/CHANGELOG.md
