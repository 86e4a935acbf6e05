"""From the user's files to examples: read, recognise, tokenise, cache and split."""

from cloud_agents.data.corpus import prepare
from cloud_agents.data.encoder import Encoder
from cloud_agents.data.example import Corpus, Example, Examples, MixedRows, Question, questions_in
from cloud_agents.data.preview import render_example
from cloud_agents.data.tokenizer import load_tokenizer

__all__ = [
    "Corpus",
    "Encoder",
    "Example",
    "Examples",
    "MixedRows",
    "Question",
    "load_tokenizer",
    "prepare",
    "questions_in",
    "render_example",
]
