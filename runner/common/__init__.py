"""Small helpers that both the parent and a trial's process use."""
