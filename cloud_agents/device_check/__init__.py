"""`scripts/check-device`: the real coordinator and agents, tried on this machine's device."""
