"""What runs a model, and where."""
