"""What a model is asked for a row, and all that a score needs to judge its answer."""

import json

from cloud_agents.data.cells import is_empty, text_of, typed
from cloud_agents.data.conversation import ASSISTANT, USER, Conversation
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.example import Question
from cloud_agents.data.rows import Row
from cloud_agents.data.template import as_messages


def question_of(row: Row, encoder: Encoder, source: str) -> Question | None:
    """Return the question that a row's last answer answers. A document or tokens have none."""
    conversation, shape = row.contents[0], row.shape
    if not isinstance(conversation, Conversation):
        return None
    turns, reference = list(conversation.turns), None
    if turns[-1].role == ASSISTANT:
        answer = turns.pop()
        calls = [{"name": call.name, "arguments": call.arguments} for call in answer.calls]
        reference = json.dumps(calls if calls[1:] else calls[0]) if calls else answer.content
    if shape.reference and not is_empty(given := row.cells.get(shape.reference)):
        reference = json.dumps(typed(given)) if isinstance(given, list | dict) else text_of(given)
    text = next((turn.content for turn in reversed(turns) if turn.role == USER), "")
    return Question(
        place=f"{source}, {row.place}",
        tokens=encoder.prompt(conversation._replace(turns=turns)),
        prompt=as_messages(turns) if row.is_chat else text,
        reference=reference,
        columns={name: typed(cell) for name, cell in row.cells.items() if name != shape.prompt},
    )
