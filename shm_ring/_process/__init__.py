"""Processes: what Python asks of Linux, what is done at an exit, and worker processes."""
