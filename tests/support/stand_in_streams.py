"""The stand-in device's streams. Work is done at once, and what could have raced is refused."""

from collections import Counter
from contextlib import contextmanager

# Libraries may swallow an error, and an agent tries again. So each refusal is also kept here.
refusals = []
# For each stream, how many of its operations the host knows to have ended.
_host_knows = Counter()


def refuse(text):
    refusals.append(text)
    raise RuntimeError(text)


class Event:
    def __init__(self):
        self.follows, self.copies = Counter(), []

    def record(self, stream=None):
        stream = stream or Stream.current
        self.follows, self.copies = stream.follows.copy(), stream.copies

    def synchronize(self):
        global _host_knows
        _host_knows |= self.follows
        for pending in filter(None, self.copies):
            target, values = pending.pop()
            target.copy_(values)


class Stream:
    """`follows` counts, for each stream, the operations that end before this one's next."""

    is_fast = False

    def __init__(self, device=None):
        self.follows, self.copies = Counter(), []

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.follows |= event.follows

    def wait_stream(self, other):
        self.follows |= other.follows

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.is_fast

    def is_after(self, operations):
        return all(
            max(self.follows[stream], _host_knows[stream]) >= number
            for stream, number in operations.items()
        )

    def use(self, block, operation, *, writes):
        if not self.is_after(block.uses if writes else block.writes):
            refuse(f"{operation} races with another stream, for which it does not wait")
        self.follows[self] += 1
        block.uses[self] = self.follows[self]
        if writes:
            block.writes = {self: self.follows[self]}

    def copy_to_host_later(self, values, target):
        """The target holds rubbish until the host has waited for the copy."""
        values = values.clone()
        target.fill_(float("nan") if target.is_floating_point() else 111)
        self.copies = [*filter(None, self.copies), [(target, values)]]


Stream.current = Stream()


@contextmanager
def stream(chosen):
    before, Stream.current = Stream.current, chosen
    try:
        yield
    finally:
        Stream.current = before
