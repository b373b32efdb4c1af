"""The ledger, its schema and its migrations."""
