"""Tokens, weights and gradients on their way through the tensor store."""
