# The exchange mount of compose.coordinator.yml.
services:
  coordinator:
    volumes:
      - type: bind
        source: ${WARDROUND_EXCHANGE:?set it to the directory that contains plan.toml}
        target: /exchange
