import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from cloud_agents.config import Settings
from cloud_agents.data import load_tokenizer, prepare, render_example

SPECIAL_TOKENS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
TRAINING_TEXT = [
    "user assistant model system: What is the sum of one and two? The sum is three.\n\n",
    "Be brief. And then? Then four. a an and  the  theme\n\n\nthere [INST] [/INST]",
]


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLOUD_AGENTS_CACHE", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture(scope="session")
def make_tokenizer():
    """A small BPE that adds a start token, in GPT-2's style or in SentencePiece's."""

    def make(template=None, style="byte-level"):
        backend = Tokenizer(models.BPE())
        if style == "byte-level":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            alphabet = pre_tokenizers.ByteLevel.alphabet()
        else:
            lines = pre_tokenizers.Split("\n", "isolated")
            words = pre_tokenizers.Metaspace(prepend_scheme="first")
            backend.pre_tokenizer = pre_tokenizers.Sequence([words, lines])
            backend.decoder = decoders.Metaspace(prepend_scheme="first")
            alphabet = [chr(code) for code in range(10, 127)]
        trainer = trainers.BpeTrainer(
            special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(TRAINING_TEXT, trainer)
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
            chat_template=template,
        )

    return make


@pytest.fixture
def load(byte_tokenizer):
    """Prepares data, with nothing held out unless the test asks. Rows are written to a file."""

    def load(data, tokenizer=byte_tokenizer, progress=None, **settings):
        if isinstance(data, list) and isinstance(data[0], dict):
            Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in data))
            data = "rows.jsonl"
        config = Settings(data=data, **{"eval_fraction": 0, **settings})
        return prepare(config, tokenizer, vocab_size=len(tokenizer), progress=progress)

    return load


@pytest.fixture
def shown(byte_tokenizer):
    """Examples as text, with the counted parts in [[ ]] and the end byte as $."""

    def shown(examples, tokenizer=byte_tokenizer):
        return [render_example(example, tokenizer).replace("<0x00>", "$") for example in examples]

    return shown
