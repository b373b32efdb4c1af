"""The site's catalog of cases, its snapshots and its caches."""
