"""The site: readers, methods, training and jobs."""

import logging

# The package logs nothing unless the application configures logging, as `site start` does.
logging.getLogger(__name__).addHandler(logging.NullHandler())
