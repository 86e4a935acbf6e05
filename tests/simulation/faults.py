"""The stores as a process sees them: through a link that fails, from a process that dies."""

from contextlib import suppress

from greenlet import getcurrent

from cloud_agents.errors import ConflictError, ForbiddenError, MissingError, UnavailableError
from cloud_agents.pool.documents import BEGINNING
from cloud_agents.pool.responses import Response
from cloud_agents.pool.sqlite import SqliteDocuments
from cloud_agents.transport.mapped import MappedStore
from tests.simulation.world import Signal

LEASE = 3.0
# The most that each may strike at one opportunity. Each seed draws its own mix.
RATES = {
    "crash": 0.006,
    "pause": 0.008,
    "partition": 0.003,
    "outage": 0.001,
    "lost request": 0.05,
    "lost reply": 0.05,
    "repeated request": 0.05,
    "repeated reply": 0.1,
    "double claim": 1.0,
    "lost database": 0.0004,
    "refusal": 0.02,
    "stranger's page": 0.02,
    "leader refused": 0.06,
    "slow download": 0.05,
    "gateway's death": 0.02,
    "frozen writer": 0.1,
}
# Faults that cost time end after this many, so that a run that does not end is a bug.
COSTLY = ("crash", "pause", "partition", "outage", "lost database")
COSTLY += ("leader refused", "slow download", "gateway's death", "frozen writer")
BUDGET = 10
MEMORY = 2**20


class Weather:
    def __init__(self, world, *, calm=False):
        self.world, chance = world, world.random
        self._rates = {
            name: 0 if calm else chance.choice([0, 0.3, 1]) * rate for name, rate in RATES.items()
        }
        self.down_until = self.calm_from = 0.0

    def strikes(self, fault):
        faults = self.world.faults
        if fault in COSTLY and sum(faults[name] for name in COSTLY) >= BUDGET:
            return False
        struck = self.world.random.random() < self._rates[fault]
        faults[fault] += struck
        if struck and fault in COSTLY:
            self.calm_from = self.world.now + 3 * LEASE
        return struck

    def spell(self):
        return self.world.now + self.world.random.uniform(0.1, 3) * LEASE

    def hazard(self, process):
        """A moment at which the process may die or freeze. There is one on each side of a write."""
        if self.strikes("crash"):
            process.dead = True
        elif self.strikes("pause"):
            process.paused_until = self.spell()
        elif not process.dead:
            return
        self.world.wait(0)


class Server:
    """What the database and the tensor store hold."""

    def __init__(self, world, folder):
        self.folder, self.store = folder, MappedStore(folder, MEMORY)
        self.documents, self.areas, self.changed = SqliteDocuments(":memory:"), {}, Signal(world)
        self.on_write = lambda process, database, document: None
        self.on_drop = lambda process, area: None

    def lose_everything(self):
        self.areas.clear()
        for area in self.store.areas(""):
            self.store.drop_area(area)
        for name in self.documents.databases(""):
            self.documents.drop_database(name)


class Link:
    def __init__(self, server, weather, process):
        self._server, self._weather, self._process = server, weather, process

    def _read(self, call, *arguments):
        answer = self._request(call, *arguments)
        getcurrent().refusals = 0
        return answer

    def _request(self, call, *arguments):
        weather, process, world = self._weather, self._process, self._weather.world
        world.wait(world.random.uniform(0.001, 0.01))
        is_cut = world.now < max(weather.down_until, process.cut_until)
        if is_cut or weather.strikes("lost request"):
            raise UnavailableError("no answer")
        self._mislead()
        return call(*arguments)

    def _mislead(self):
        """Give a wrong answer. A refusal that lasts is no fault but an order, so none does."""
        weather, chance, thread = self._weather, self._weather.world.random, getcurrent()
        if weather.strikes("stranger's page"):
            status = chance.choice([200, 401, 403, 404, 502])
            raise Response("the pool", status, b"<html>Log in</html>", False).error("a request")
        if getattr(thread, "refusals", 0) < 2 and weather.strikes("refusal"):
            thread.refusals = getattr(thread, "refusals", 0) + 1
            raise chance.choice([ForbiddenError, MissingError])("not now")

    def _write(self, call, *arguments):
        weather = self._weather
        if weather.strikes("partition"):
            self._process.cut_until = weather.spell()
        if weather.strikes("outage"):
            weather.down_until = weather.spell()
        if weather.strikes("lost database"):
            self._server.lose_everything()
        weather.hazard(self._process)
        answer = self._request(call, *arguments)
        self._server.changed.ring()
        weather.hazard(self._process)
        if weather.strikes("repeated request"):
            answer = call(*arguments)
        if weather.strikes("lost reply"):
            raise UnavailableError("no reply")
        self._mislead()
        getcurrent().refusals = 0
        return answer

    def _transfer(self, name):
        """Weights and results take as long as this process's link needs."""
        if not name.startswith("step"):
            self._weather.world.wait(self._process.link_seconds)

    def _download(self, name):
        self._transfer(name)
        if (
            self._process.is_agent
            and name.startswith("version")
            and self._weather.strikes("slow download")
        ):
            self._weather.world.wait(self._weather.spell() - self._weather.world.now)


class LinkedDocuments(Link):
    def create_database(self, name, rules):
        self._write(self._server.documents.create_database, name, rules)

    def drop_database(self, name):
        self._write(self._server.documents.drop_database, name)

    def databases(self, prefix):
        return self._read(self._server.documents.databases, prefix)

    def get(self, database, id):
        weather, process = self._weather, self._process
        if id == "leader" and process.is_agent:
            if weather.strikes("leader refused"):
                process.refused_until = weather.world.now + weather.world.random.uniform(0.2, 1)
                process.refusal = weather.world.random.choice([ForbiddenError, MissingError])
            if weather.world.now < process.refused_until:
                raise process.refusal("no leader")
        return self._read(self._server.documents.get, database, id)

    def put(self, database, document):
        return self._write(self._put, database, document)

    def add(self, database, documents):
        self._write(self._server.documents.add, database, documents)
        self._server.on_write(self._process, database, documents[0])

    def changes(self, database, since, timeout, *where):
        world, changes = self._weather.world, self._server.documents.changes
        deadline = world.now + timeout
        found = self._read(changes, database, since, 0, *where)
        while not found.documents and world.now < deadline:
            self._server.changed.wait(deadline - world.now)
            found = changes(database, found.since, 0, *where)
        if found.documents and self._weather.strikes("repeated reply"):
            return found._replace(since=world.random.choice([since, BEGINNING]))
        return found

    def _put(self, database, document):
        documents = self._server.documents
        try:
            revision = documents.put(database, document)
        except ConflictError:
            # As on a cluster, where both writers of a job may be told that they won.
            if "job_type" not in document or not self._weather.strikes("double claim"):
                raise
            stored = documents.get(database, document["_id"])
            if self._weather.world.random.random() < 0.5 or stored["status"] == "completed":
                return stored["_rev"]
            revision = documents.put(database, document | {"_rev": stored["_rev"]})
        self._server.on_write(self._process, database, document)
        return revision


class LinkedChunks(Link):
    def create_area(self, area):
        self._write(self._server.areas.setdefault, area, {})

    def drop_area(self, area):
        self._server.on_drop(self._process, area)
        self._write(self._server.areas.pop, area, None)

    def areas(self, prefix):
        return self._read(lambda: sorted(a for a in self._server.areas if a.startswith(prefix)))

    def put(self, area, name, data):
        self._transfer(name)
        self._write(lambda: _find(self._server.areas, area).setdefault(name, data))

    def get(self, area, name, limit):
        self._download(name)
        return self._read(lambda: _find(_find(self._server.areas, area), name))


class LinkedGateway(Link):
    """The real mapped store, as an agent elsewhere has it."""

    def put(self, blob, index, data):
        if self._weather.strikes("gateway's death"):
            self._weather.down_until = self._weather.spell()
            with suppress(ConflictError, MissingError):
                self._server.store.allocate(blob)
                with self._server.store.writing(blob) as stored:
                    stored.write(index, 0, data[: len(data) // 2])
        self._transfer(blob.name)
        self._write(self._server.store.put, blob, index, data)

    def get(self, blob, index, into):
        self._download(blob.name)
        self._read(self._server.store.get, blob, index, into)


class Mapped(MappedStore):
    """The real mapped store, in a process that may freeze with a buffer in its hands."""

    def __init__(self, server, weather, process):
        super().__init__(server.folder, MEMORY)
        self.server, self.weather, self.process = server, weather, process

    def map_new(self, blob):
        mapping = super().map_new(blob)
        if self.process.is_agent and self.weather.strikes("frozen writer"):
            self.process.paused_until = self.weather.spell()
            self.weather.world.wait(0)
        return mapping

    def publish(self, mapping):
        self.weather.hazard(self.process)
        super().publish(mapping)

    def drop_area(self, area):
        self.server.on_drop(self.process, area)
        self.weather.hazard(self.process)
        super().drop_area(area)


def _find(mapping, key):
    if key not in mapping:
        raise MissingError(f"there is no {key}")
    return mapping[key]
