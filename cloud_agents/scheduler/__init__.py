"""Jobs to agents: the queue, the choice of agent, and audits. Nothing here imports torch."""
