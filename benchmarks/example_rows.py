"""Writes the example data in config/data. Its phrases are model-written.

The answers in facts.jsonl are those of SmolLM2-360M-Instruct (Hugging Face, Apache 2.0).

The held-out requests use places, topics and people that training never sees.
"""

import json
import random
import runpy
from itertools import cycle
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "config/data"


def listed(text: str) -> list[str]:
    return " ".join(text.split()).split(", ")


def tool(name: str, description: str, **types: str) -> dict:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    tool("get_weather", "The forecast for a city.", city="string"),
    tool("set_timer", "Start a timer.", minutes="integer"),
    tool("send_message", "Text someone.", to="string", text="string"),
]
CITIES = listed("""Oslo, Lima, Cairo, Perth, Porto, Denver, Nairobi, Osaka, Leeds, Quito, Hanoi,
Turin, Dakar, Malmo, Austin, Graz, Bergen, Seville, Accra, Tallinn, Bogota,
Cork, Lyon, Mumbai""")
PEOPLE = listed("""Ana, Tom, Priya, Luis, Mei, Omar, Greta, Sam, Nina, Kofi, Ivan, Zoe, Hugo,
Lena, Raj, Emma""")
TEXTS = listed("""I am running late, dinner is ready, call me back, the train is delayed,
see you at noon, the keys are under the mat, happy birthday, we need more milk,
the meeting has moved, I got home safely, bring an umbrella, the parcel has arrived,
good luck today, lunch is on me, I left my coat behind, the door is open""")
FORMS = {
    "get_weather": [
        "What is the weather in {city}?",
        "Will it rain in {city} today?",
        "Do I need a coat in {city}?",
        "{city} forecast, please.",
        "How warm is it in {city}?",
    ],
    "set_timer": [
        "Set a timer for {minutes} minutes.",
        "Wake me in {minutes} minutes.",
        "The bread needs {minutes} minutes. Time it.",
        "{minutes} minute countdown, please.",
        "Ring after {minutes} minutes.",
    ],
    "send_message": [
        "Tell {to} that {text}.",
        "Text {to}: {text}",
        "Let {to} know: {text}.",
        'Send "{text}" to {to}.',
        "Message {to} saying {text}.",
    ],
}


def calls(chance: random.Random, count: int, part: slice) -> list[dict]:
    rows = []
    for index in range(count):
        name = list(FORMS)[index % 3]
        arguments = {
            "get_weather": {"city": chance.choice(CITIES[part])},
            "set_timer": {"minutes": chance.choice(range(2, 92)[part])},
            "send_message": {"to": chance.choice(PEOPLE[part]), "text": chance.choice(TEXTS[part])},
        }[name]
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        asked = {"role": "user", "content": chance.choice(FORMS[name]).format(**arguments)}
        rows.append(
            {"messages": [asked, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS}
        )
    return rows


THINGS = listed("""apples, pears, books, coins, stamps, pens, cups, hats, keys, eggs, socks, plants,
shells, maps, bells, nails""")


TOPICS = listed("""rivers, trains, owls, bridges, clouds, violins, deserts, candles, forests, bees,
ladders, mirrors, whales, tents, clocks, lemons, castles, bicycles, islands, pianos, foxes, kites,
glaciers, boots, libraries, tulips, rockets, frogs, ovens, harbours, pencils, wolves, carpets,
comets, onions, caves, drums, spiders, lamps, boats, cherries, tunnels, rabbits, pillows,
volcanoes, spoons, eagles, gardens, robots, waves, cats, windows, mushrooms, towers, gloves,
stars, horses, baskets,
lakes, guitars,
ants, tomatoes, airports, sharks, blankets, mountains, cameras, ducks, roses, chairs,
storms, bears, markets, olives, planets, snails, hammers, beaches, parrots, farms, grapes, tigers,
umbrellas, meadows, buses, crabs, flutes, peaches, museums, goats, puzzles, rainbows, dogs, carrots,
tractors, dolphins, sofas, waterfalls, moths, trumpets, bananas, villages, sheep, kettles, ferns,
penguins, balloons, canyons, mice, scarves, oranges, lions""")


def pairs(chance: random.Random, count: int, part: slice) -> list[dict]:
    """Each question has two numbers, and asks for one of them."""
    rows = []
    for _ in range(count):
        name, things = chance.choice(PEOPLE[part]), chance.sample(THINGS[part], 2)
        numbers, asked = chance.sample(range(2, 99), 2), chance.randrange(2)
        has = f"{name} has {numbers[0]} {things[0]} and {numbers[1]} {things[1]}."
        rows.append(
            {
                "prompt": turn("user", f"{has} How many {things[asked]}?"),
                "chosen": turn("assistant", f"{numbers[asked]}."),
                "rejected": turn("assistant", f"{numbers[1 - asked]}."),
            }
        )
    return rows


def prompts(topics: list[str]) -> list[dict]:
    return [
        {"prompt": turn("user", f"Describe {topic} in at most ten words."), "topic": topic}
        for topic in topics
    ]


def facts(topics: list[str]) -> list[dict]:
    """Each answer is the teacher's greedy one, as far as its last whole sentence."""
    from learning import TEACHER, answers

    asked = [turn("user", f"What should I know about {topic}? Be brief.") for topic in topics]
    texts = (text[: text.rfind(".") + 1] for text in answers(TEACHER, TEACHER, asked, 64))
    pairs = zip(asked, texts, strict=True)
    return [{"prompt": prompt, "completion": turn("assistant", text)} for prompt, text in pairs]


SHOP = runpy.run_path(str(FOLDER.parent / "shop.py"))
ENQUIRIES = {
    "stock": ["How many {} are in stock?", "How many {} are left?", "What is our stock of {}?"],
    "price": ["What do {} cost?", "How much are the {}?", "What must I pay for {}?"],
}


def enquiries(chance: random.Random, items: list[str]) -> list[dict]:
    """Each prompt begins with two worked examples, without which a small model never calls."""

    def worked(question: str, name: str, item: str) -> list[dict]:
        call = {"type": "function", "function": {"name": name, "arguments": {"item": item}}}
        result = str(SHOP[name](item))
        asked = [*turn("user", question), {"role": "assistant", "tool_calls": [call]}]
        return [*asked, *turn("tool", result), *turn("assistant", f"{result}.")]

    shown = worked("How many nails are in stock?", "stock", "nails")
    shown += worked("What is the price of hats?", "price", "hats")
    rows = []
    for item, name in zip(items, cycle(ENQUIRIES), strict=False):
        question = turn("user", chance.choice(ENQUIRIES[name]).format(item))
        rows.append({"prompt": shown + question, "answer": SHOP[name](item)})
    return rows


def turn(role: str, text: str) -> list[dict]:
    return [{"role": role, "content": text}]


def write(name: str, rows: list[dict]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    chance = random.Random(0)
    write("tools", calls(chance, 144, slice(None, -5)))
    write("tools-test", calls(chance, 30, slice(-5, None)))
    write("pairs", pairs(chance, 192, slice(None, -5)))
    write("pairs-test", pairs(chance, 64, slice(-5, None)))
    write("topics", prompts(TOPICS[:80]))
    write("topics-test", prompts(TOPICS[80:]))
    write("shop", enquiries(chance, TOPICS[:80]))
    write("shop-test", enquiries(chance, TOPICS[80:]))
    write("facts", facts(TOPICS[:80]))
    write("facts-test", facts(TOPICS[80:]))
