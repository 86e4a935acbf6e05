"""What a run keeps in `output_dir`: checkpoints, journals and the exported model."""
