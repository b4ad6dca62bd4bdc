"""The side that runs the model, in a process or a thread."""
