"""Child processes, devices and performance tuning.

All process-wide tuning is in this package: malloc in `allocator`, the garbage collector in
`tuning` and `child_entrypoint`, thread counts in `devices` and `prefetch`, and the environment of
child processes in `processes`.
"""
