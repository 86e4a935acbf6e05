"""Loads a tokenizer from the Hub or a folder, or builds the one that reads bytes."""

import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from cloud_agents.errors import ConfigError

BYTES = "bytes"

_END = "\0"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_VOCABULARY_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_REMEDY = "Name the tokenizer in the config:  tokenizer: HUB_ID, a folder or bytes"


def load_tokenizer(
    name: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    if name == BYTES:
        return _byte_tokenizer()
    _check_location(str(name))
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    # transformers passes on whatever the Hub client, json and tokenizers raise, even Exception.
    except Exception as error:
        raise _explain(str(name), error) from error
    # Without its files, a model's tokenizer class loads with nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise _no_files(str(name))
    return tokenizer


def _check_location(name: str) -> None:
    folder = Path(name)
    if folder.is_dir():
        if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
            raise _no_files(name)
    elif folder.exists() or not _HUB_ID.fullmatch(name):
        raise ConfigError(f"{name} is not a folder or a Hub id. Check model_id and tokenizer.")


def _no_files(name: str) -> ConfigError:
    return ConfigError(f"{name} has no tokenizer files, such as tokenizer.json. {_REMEDY}")


def _explain(name: str, error: Exception) -> ConfigError:
    reason = str(error).strip().partition("\n")[0]
    if "trust_remote_code" in str(error):
        return ConfigError(
            f"The tokenizer of {name} runs code of its own. "
            "If you trust it, set  trust_remote_code: true"
        )
    if isinstance(error, OSError) and not Path(name).is_dir():
        return ConfigError(
            f"{name} is not a folder here, and the Hub does not give it. Check model_id, "
            "model_revision, tokenizer and the network; for a private or gated model, "
            f"run `hf auth login`. ({reason})"
        )
    return ConfigError(
        f"The tokenizer files of {name} are missing or damaged ({reason}). {_REMEDY}"
    )


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    # The byte-level alphabet keeps the printable bytes, and spells the others from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]
    # An end token is matched in the raw text, where byte 0's spelling would be a real letter.
    letters[0] = _END
    backend = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    # Some model types load any tokenizer with their own class, which adds what is not set here.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, pad_token=_END, unk_token=_END
    )
