"""Checkpoints cut into shards and kept by agents, so that a run outlives its coordinator's disk."""
