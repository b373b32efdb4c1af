"""The release policy and the audit log."""
