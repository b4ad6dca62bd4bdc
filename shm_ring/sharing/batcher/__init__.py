"""The batcher of shared models. It is `serve`'s, with plans in the place of a model's methods."""
