"""Train language models on machines that come and go, and get the same model."""
