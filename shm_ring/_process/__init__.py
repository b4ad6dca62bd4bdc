"""Processes: workers, exits, and what Python asks of Linux. Nothing here knows what a worker does.

linux     files in memory, locks, /proc, the count of cores
exit      what is done when a process ends, and in which order
signals   putting off signal handlers while a process is started
child     a worker's own side: its tie to its owner, and its `Link`
start     the two ways to start one: `StartMethod` and `Interpreter`
worker    the owner's side: `Worker`, whose docstring shows how all this is used
"""
