"""Processes, threads and time, all decided by one seed."""

import heapq
import itertools
import queue
import random
from collections import Counter, deque

from greenlet import GreenletExit, getcurrent, greenlet

from cloud_agents.system.clock import Clock


class World:
    """Runs one thread at a time, each until it waits. Time passes only when all of them wait."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.faults = Counter()
        self.watch = lambda process, move: move()
        self._due, self._order, self._threads = [], itertools.count(), []
        self._scheduler = getcurrent()

    def start(self, process, function):
        thread = greenlet(function, self._scheduler)
        thread.process, thread.turn = process, 0
        self._threads.append(thread)
        self.wake(thread, self.now)

    def wake(self, thread, at):
        heapq.heappush(self._due, (at, next(self._order), thread, thread.turn))

    def wait(self, seconds):
        thread = getcurrent()
        if thread.process.dead and self._due is None:
            raise GreenletExit
        self.wake(thread, self.now + seconds)
        self._scheduler.switch()

    def run(self, until, deadline):
        while not until():
            self.now, _, thread, turn = heapq.heappop(self._due)
            assert self.now < deadline, "the run does not end"
            process = thread.process
            if turn != thread.turn or process.dead or thread.dead:
                continue
            if process.paused_until > self.now:
                self.wake(thread, process.paused_until)
                continue
            thread.turn += 1
            self.watch(process, thread.switch)

    def end(self):
        """Only now do the killed unwind. Until here no `finally` of theirs has run."""
        self._due = None
        for thread in self._threads:
            thread.process.dead = True
        for thread in self._threads:
            thread.throw()


class Signal:
    def __init__(self, world):
        self._world, self._waiting = world, {}

    def wait(self, seconds):
        self._waiting[getcurrent()] = getcurrent().turn
        self._world.wait(seconds)

    def ring(self):
        for thread, turn in self._waiting.items():
            if thread.turn == turn:
                self._world.wake(thread, self._world.now)
        self._waiting.clear()


class Mailbox:
    def __init__(self, world):
        self._items, self._signal = deque(), Signal(world)

    def put(self, item):
        self._items.append(item)
        self._signal.ring()

    def get(self, *, timeout):
        if not self._items and timeout:
            self._signal.wait(timeout)
        if not self._items:
            raise queue.Empty
        return self._items.popleft()


class Process(Clock):
    """The clock of one process: hours off, a little fast or slow, and able to die or freeze."""

    def __init__(self, world):
        self.world = world
        self.dead, self.paused_until, self.cut_until = False, 0.0, 0.0
        self.link_seconds = 0.0
        self.term, self.is_agent, self.refused_until = None, False, 0.0
        self._offset, self._rate = world.random.uniform(0, 1e5), world.random.uniform(0.95, 1.05)

    def now(self):
        return self._offset + self._rate * self.world.now

    def date(self):
        return f"{self.now():.3f}"

    def sleep(self, seconds):
        self.world.wait(seconds / self._rate)

    def spawn(self, name, function):
        self.world.start(self, function)

    def inbox(self):
        return Mailbox(self.world)

    def nonce(self):
        return f"{self.world.random.getrandbits(32):08x}"

    def chance(self):
        return self.world.random.random()
