# One real coordinator: see docs/deployment.md. WARDROUND_EXCHANGE is a host directory that
# contains plan.toml, and receives invitations and backups.
name: wardround-coordinator
# Resolves WARDROUND_EXCHANGE against the working directory: see compose.site.yml.
include:
  - path: compose.coordinator-exchange.yml
    project_directory: ${PWD:-..}
---
services:
  coordinator:
    extends: {file: compose.base.yml, service: coordinator}
    command:
      [coordinator, start, /coordinator, --plan, /exchange/plan.toml, --stay, --dashboard, "0.0.0.0:8080"]
    ports:
      - "${WARDROUND_SITES_PORT:-9443}:${WARDROUND_SITES_PORT:-9443}"
      - "127.0.0.1:${WARDROUND_PORT:-8080}:8080"
    volumes:
      - coordinator:/coordinator
volumes:
  coordinator:
