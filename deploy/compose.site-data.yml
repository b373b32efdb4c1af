# The data mount of compose.site.yml.
services:
  site:
    volumes:
      - type: bind
        source: ${WARDROUND_DATA:?set it to the directory of labelled images}
        target: /data
        read_only: true
