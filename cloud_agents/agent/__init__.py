"""The agent's side of a step: follow the leader, claim a job, compute it, store the result."""
