"""A term: one unbroken hold on the pool and on the output folder."""

from typing import NamedTuple

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.couchdb_client import CouchDBClient
from cloud_agents.system.clock import Clock, Halt


class Term(NamedTuple):
    """These are a term's ways to the pool, the disk and time. `halt` ends all of its threads."""

    client: CouchDBClient
    folder: TermFolder
    clock: Clock
    halt: Halt
