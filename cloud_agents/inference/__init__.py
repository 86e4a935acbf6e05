"""A run's model outside training: evaluating it, generating with it, and exporting it."""
