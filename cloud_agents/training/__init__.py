"""The coordinator's side of a run. `trainer.py` has the step; start there."""
