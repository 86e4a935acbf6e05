"""Who leads a pool: the lease, the queue of waiting runs, and what a new leader tidies."""
