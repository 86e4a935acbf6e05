"""The `cloud-agents` command."""

from cloud_agents.cli.entry import main

__all__ = ["main"]
