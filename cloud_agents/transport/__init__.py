"""Weights and gradients on their way through the tensor store, coded bucket by bucket."""
