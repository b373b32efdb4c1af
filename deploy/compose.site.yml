# One real site: see docs/deployment.md. It publishes no port.
name: wardround-site
# Compose resolves relative paths against this file's directory. The include resolves
# WARDROUND_DATA against the working directory instead.
include:
  - path: compose.site-data.yml
    project_directory: ${PWD:-..}
# A separate document, because Compose 2 refuses to override a service in the one that includes it.
---
services:
  site:
    extends: {file: compose.base.yml, service: site}
    environment: [HTTPS_PROXY, NO_PROXY]
    volumes:
      - site:/site
volumes:
  site:
