"""Input validation, threads, devices, tracing and the progress bar."""
