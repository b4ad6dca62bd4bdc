"""The side that calls `serve`: it starts the batchers, and holds the `Server`."""
