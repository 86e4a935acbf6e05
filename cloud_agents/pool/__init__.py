"""A pool's documents, logins and lease, and who in it is alive. Nothing here imports torch."""
