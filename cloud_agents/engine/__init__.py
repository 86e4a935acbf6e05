"""The model on both sides: an agent's replica, and the coordinator's master weights."""
