"""Jobs to agents: their shares, and every attempt at them. Nothing here imports torch."""
