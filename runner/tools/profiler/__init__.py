"""`profile=true`: where a step's time and memory go, and what to change."""
