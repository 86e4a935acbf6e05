"""The example data: reminders in plain words, and as JSON. Its phrases are model-written."""

import json
import random

TASKS = """call the dentist, water the plants, pay the rent, book a haircut, renew my passport,
pick up the parcel, send the invoice, back up the laptop, feed the cat, buy train tickets,
return the library books, take out the bins, order printer ink, charge the bike lights,
email the landlord, defrost the freezer, submit my timesheet, cancel the trial, wash the car,
check the tyre pressure, post the birthday card, collect the prescription, walk the dog,
print the contract, bake bread, clean the oven, update the budget, phone my sister,
review the slides, move the car"""
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
FORMS = [
    "Remind me to {task} on {day} at {time}.",
    "On {day} at {time} I need to {task}.",
    "Don't let me forget to {task}, {day} {time}",
    "I have to {task} at {time} on {day}.",
    "{day}, {time}: {task}",
    "Could you nudge me at {time} this {day} to {task}?",
]


def _row(chance: random.Random) -> dict[str, str]:
    task, day = " ".join(chance.choice(TASKS.split(",")).split()), chance.choice(DAYS)
    time = f"{chance.randint(7, 21)}:{chance.choice(['00', '15', '30', '45'])}"
    return {
        "prompt": chance.choice(FORMS).format(task=task, day=day, time=time),
        "completion": json.dumps({"task": task, "day": day, "time": time}),
    }


def reminders() -> str:
    """Return the example rows as JSON Lines. `config/data/reminders.jsonl` is a copy."""
    chance = random.Random(0)
    return "".join(json.dumps(_row(chance)) + "\n" for _ in range(168))
