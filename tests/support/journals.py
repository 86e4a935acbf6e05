"""The journals of a run too large to train in a test. They are made up."""

import json
import math
import random


def write_journals(root, *, agents, steps):
    """One step a second, in which one agent in turn does one job. Agent 1 dies half way."""
    chance = random.Random(0)
    root.mkdir(exist_ok=True)
    with (root / "metrics.jsonl").open("w") as metrics, (root / "events.jsonl").open("w") as events:

        def note(at, event, agent, **facts):
            line = {"step": 0, "at": at, "event": event, "agent": f"a{agent}", **facts}
            print(json.dumps(line), file=events)

        for agent in range(agents):
            note(0, "joined", agent, name=f"machine-{agent}")
        for step in range(1, steps + 1):
            loss = 2 + 3 / math.sqrt(step) + chance.gauss(0, 0.1)
            print(json.dumps({"step": step, "loss": loss, "grad_norm": 1.0}), file=metrics)
            note(step, "job", step % agents, fetch=0.1, compute=0.6, send=0.2)
            if step == steps // 2:
                note(step, "died", 1)
                note(step, "reissued", 0)
                note(step, "joined", 1, name="machine-1")
