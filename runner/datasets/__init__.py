"""Finding, checking and downloading published data files. Both parent and child use it."""
