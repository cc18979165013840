"""`make bench`: times runner's real command against its rivals and against the bare step."""
