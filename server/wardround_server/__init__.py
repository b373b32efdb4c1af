"""The coordinator: task sequencing, ledger and gateway."""

import logging

logging.getLogger(__name__).addHandler(logging.NullHandler())
