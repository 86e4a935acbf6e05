"""An agent of several devices: one member of the pool, and a torch.distributed group inside."""
