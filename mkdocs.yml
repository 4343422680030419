site_name: queuety-async
site_description: Durable workflows, jobs and budgeted agents inside your asyncio program.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
hooks: [docs/example_pages.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/*
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/delegates.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Tutorial:
      - tutorial/workflow-functions.md
      - tutorial/first-workflow.md
      - tutorial/web-service.md
      - tutorial/agents.md
  - How-to:
      - how-to/tasks.md
      - how-to/fan-out.md
      - how-to/wait-for-workflows.md
      - how-to/loops-and-timers.md
      - how-to/signals-and-gates.md
      - how-to/cancel-and-compensate.md
      - how-to/spending-caps.md
      - how-to/tenant-budgets.md
      - how-to/streams.md
      - how-to/any-sdk.md
      - how-to/pydantic-ai.md
      - how-to/jobs.md
      - how-to/shared-limits.md
      - how-to/fairness-and-debounce.md
      - how-to/schedules.md
      - how-to/state-machines.md
      - how-to/blocking-code.md
      - how-to/sqlalchemy.md
      - how-to/django.md
      - how-to/processes.md
      - how-to/testing.md
      - how-to/deploy.md
      - how-to/probes-and-alerts.md
      - how-to/upgrade.md
      - how-to/postgresql.md
      - how-to/change-live-code.md
      - how-to/change-a-live-workflow.md
      - how-to/find-and-retry.md
      - how-to/inspect-and-repair.md
      - how-to/dashboard.md
      - how-to/telemetry.md
      - how-to/webhooks.md
      - how-to/retention-and-backups.md
      - how-to/erase-a-customer.md
      - how-to/encryption.md
  - Concepts:
      - concepts/choosing-a-style.md
      - concepts/handlers-and-state.md
      - concepts/replay.md
      - concepts/budgets.md
      - concepts/order.md
      - concepts/guarantees.md
      - concepts/architecture.md
      - concepts/coming-from.md
  - Reference:
      - reference/api.md
      - reference/workflow-functions.md
      - reference/cli.md
      - reference/limits.md
      - performance.md
