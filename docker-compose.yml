# A whole federation on one machine: `docker compose up`, then open http://localhost:8080.
# docs/compose.md lists the variables.

x-site: &site
  extends: {file: deploy/compose.base.yml, service: site}
  depends_on:
    coordinator: {condition: service_healthy}
  # The same two commands as in a real deployment.
  entrypoint: [sh, -ec]
  command:
    - |
      test -e /site/site.key ||
        wardround site join /inbox/invitation /site --data /inbox/data $$(cat /inbox/join-options)
      exec wardround site start /site

services:
  # Runs once: creates the coordinator directory, and each site's invitation and data.
  provision:
    extends: {file: deploy/compose.base.yml, service: built}
    entrypoint: [python, -m, wardround.simulation.compose]
    environment:
      DATASET: ${WARDROUND_DATASET:-}
      DATA: ${WARDROUND_DATA:+/input/data}
      PLAN: ${WARDROUND_PLAN:+/input/plan.toml}
      WEIGHTS: ${WARDROUND_WEIGHTS:+/input/weights.safetensors}
      TASKS: ${WARDROUND_TASKS:-}
      METHOD: ${WARDROUND_METHOD:-}
    volumes:
      - coordinator:/coordinator
      - inbox-1:/inboxes/site-1
      - inbox-2:/inboxes/site-2
      - inbox-3:/inboxes/site-3
      - {type: bind, source: "${WARDROUND_DATA:-./deploy/unset}", target: /input/data, read_only: true}
      - {type: bind, source: "${WARDROUND_PLAN:-./deploy/unset}", target: /input/plan.toml, read_only: true}
      - {type: bind, source: "${WARDROUND_WEIGHTS:-./deploy/unset}", target: /input/weights.safetensors, read_only: true}
    networks: [operator]

  coordinator:
    extends: {file: deploy/compose.base.yml, service: coordinator}
    depends_on:
      provision: {condition: service_completed_successfully}
    # The dashboard listens only on the operator network, which no site is attached to.
    command:
      [coordinator, start, /coordinator, --stay, --dashboard, "dashboard:${WARDROUND_PORT:-8080}", --trust-network]
    ports: ["127.0.0.1:${WARDROUND_PORT:-8080}:${WARDROUND_PORT:-8080}"]
    volumes: ["coordinator:/coordinator"]
    networks:
      operator: {aliases: [dashboard]}
      site-1:
      site-2:
      site-3:

  site-1:
    <<: *site
    volumes: ["site-1:/site", "inbox-1:/inbox:ro"]
    networks: [site-1]
  site-2:
    <<: *site
    volumes: ["site-2:/site", "inbox-2:/inbox:ro"]
    networks: [site-2]
  site-3:
    <<: *site
    volumes: ["site-3:/site", "inbox-3:/inbox:ro"]
    networks: [site-3]

networks:
  operator:
  site-1: {internal: true}
  site-2: {internal: true}
  site-3: {internal: true}

volumes:
  coordinator:
  site-1:
  site-2:
  site-3:
  inbox-1:
  inbox-2:
  inbox-3:
