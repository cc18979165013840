"""Tools that run a trial's own step: the doctor, the profiler and the exporter."""
