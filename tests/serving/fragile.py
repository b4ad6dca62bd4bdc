"""A model that needs no torch, so that its batchers start quickly, and that can be made to die."""

import os

import numpy as np


class Fragile:
    """Adds its weights to each request."""

    POISON = 999

    def __init__(self):
        self.weights = {key: np.array(0) for key in "abc"}

    def __call__(self, x):
        if (x == self.POISON).any():
            os._exit(42)
        return x + sum(self.weights.values())

    def state_dict(self):
        return self.weights

    def load_state_dict(self, weights):
        self.weights = weights
        self(weights["a"])
        assert weights["b"] >= 0, "refused"
