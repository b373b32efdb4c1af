"""Read-only views of a ledger: dashboard, report, CSV tables and Prometheus metrics."""
