site_name: tfagents_lite
theme:
  name: material
  font: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - choosing.md
  - settings.md
  - Agents: [agents/dqn.md, agents/a2c-ppo.md, agents/ddpg-td3-sac.md, agents/xqc.md, agents/iql-bandit.md, agents/pgpe.md]
  - own-envs.md
  - jax-envs.md
  - memory.md
  - cost-limit.md
  - curiosity.md
  - several-agents.md
  - logs.md
  - datasets.md
  - own-models.md
  - own-algorithms.md
  - command-line.md
  - comparing.md
  - tuning.md
  - monitoring.md
  - checkpoints.md
  - changing.md
  - serving.md
  - gpu.md
  - workers.md
  - not-learning.md
  - migrating.md
  - results.md
  - performance.md
  - api.md
  - architecture.md
  - contributing.md
