import pytest

from cloud_agents.pool.connection import Connection


@pytest.fixture
def invite(lab, command):
    """Invites a name to the lab's pool, which then keeps its tensors in attachments."""
    lab.settings["tensor_store"] = "couchdb"

    def invite(name, *flags):
        ended = command("invite", name, *lab.command_line(), *flags)
        assert (ended.status, len(ended.out.split())) == (0, 1), ended.err
        return Connection.from_token(ended.out)

    return invite
