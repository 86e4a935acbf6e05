"""A tokenizer from the Hub, from a folder or for bytes, with the run's template and tokens."""

import json
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from cloud_agents.config import Settings
from cloud_agents.config.schema import listed
from cloud_agents.data.conversation import ASSISTANT, SYSTEM, USER, Conversation, Turn
from cloud_agents.data.template import MARKER, QUESTION, Template, TemplateRefusedError
from cloud_agents.errors import ConfigError
from cloud_agents.system import hub
from cloud_agents.system.text import NotTextError, decode, normalise

BYTES, CHATML = "bytes", "chatml"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")

_END = "\0"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_VOCABULARY_FILES = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_DEFAULT_SYSTEM = """{%- if messages[0]["role"] != "system" -%}
{%- set messages = [{"role": "system", "content": TEXT}] + messages -%}
{%- endif %}"""
# For a template that has no system turn, the system's text goes before the user's first.
_SYSTEM_AS_THE_USERS = """{%- set own = messages[0]["role"] == "system" -%}
{%- set system, turns = (messages[0]["content"], messages[1:]) if own else (TEXT, messages) -%}
{%- if turns and turns[0]["role"] == "user" and not turns[0]["content"].startswith(TEXT) -%}
{%- set first = {"role": "user", "content": system + "\\n\\n" + turns[0]["content"]} -%}
{%- set messages = [first] + turns[1:] -%}
{%- endif %}"""
_FILLING = """{%- set filled = namespace(turns=[]) -%}
{%- for turn in messages -%}
{%- if turn["role"] == "user" and turn["content"] is string -%}
{%- set own = {"role": "user", "content": BEFORE + turn["content"] + AFTER} -%}
{%- set filled.turns = filled.turns + [own] -%}
{%- else -%}
{%- set filled.turns = filled.turns + [turn] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages = filled.turns %}"""
_REMEDY = "Name the tokenizer in the config:  tokenizer: HUB_ID, a folder or bytes"


def load_tokenizer(
    name: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    if name == BYTES:
        return _byte_tokenizer()
    _check_location(str(name))

    def load(only_cached: bool) -> Any:
        options = {"trust_remote_code": trust_remote_code, "local_files_only": only_cached}
        return AutoTokenizer.from_pretrained(name, revision=revision, **options)

    try:
        tokenizer: PreTrainedTokenizerBase = (
            load(True) if Path(name).is_dir() else hub.fetch(str(name), revision, load)
        )
    # transformers passes on whatever the Hub client, json and tokenizers raise, even Exception.
    except Exception as error:
        raise _explain(str(name), error) from error
    # Without its files, a model's tokenizer class loads with nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise _no_files(str(name))
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def template_of(config: Settings) -> str | None:
    """Return the text of the template that the settings give in place of the tokenizer's own."""
    name = config.chat_template
    if not isinstance(name, str):
        return None
    if name == CHATML:
        return (files(__package__) / "chatml.jinja").read_text("utf-8")
    try:
        return decode(Path(name).read_bytes())
    except OSError as error:
        raise ConfigError(
            f"chat_template: cannot read {name}: {error.strerror}. "
            f"It takes true, false, {CHATML} or a file with a Jinja template."
        ) from None
    except NotTextError as error:
        raise ConfigError(f"chat_template: {name} {error}") from None


def adapt(tokenizer: PreTrainedTokenizerBase, config: Settings, template: str | None) -> list[int]:
    """Give the tokenizer the run's template and tokens. Return the ids whose rows are trained.

    Those are `special_tokens`, and ChatML's own for a model that has not been taught them.
    Only a token that marks turns is special to the tokenizer, since decoding drops those.
    """
    tokens = listed(config.special_tokens)
    if config.chat_template == CHATML:
        tokens += [token for token in CHATML_TOKENS if token not in str(tokenizer.chat_template)]
    tokenizer.chat_template = template or tokenizer.chat_template
    if tokens:
        controls = _between_turns(tokenizer)
        special = {t for t in tokens if t in controls or t in tokenizer.all_special_tokens}
        for token in tokens:
            added = AddedToken(token, special=token in special, normalized=False)
            tokenizer.add_tokens([added], special_tokens=added.special)
    if config.system_prompt and config.chat_template is not False:
        make_default(tokenizer, config.system_prompt)
    vocabulary = tokenizer.get_vocab() if tokens else {}
    return sorted({vocabulary[token] for token in tokens})


def _between_turns(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return what the template writes of its own in a plain conversation."""
    with suppress(TemplateRefusedError):
        if tokenizer.chat_template:
            turns = [Turn(role, MARKER) for role in (USER, ASSISTANT, USER)]
            return Template(tokenizer).apply(Conversation(turns), ask=True).replace(MARKER, "")
    return ""


def make_default(tokenizer: PreTrainedTokenizerBase, system: str) -> None:
    """Have the template add the system turn, so that any program asks as the model was taught."""
    if not isinstance(own := tokenizer.chat_template, str):
        return
    prefix, system = _DEFAULT_SYSTEM, normalise(system)
    try:
        Template(tokenizer).apply(Conversation([Turn(SYSTEM, system), QUESTION]))
    except TemplateRefusedError:
        prefix = _SYSTEM_AS_THE_USERS
    tokenizer.chat_template = prefix.replace("TEXT", json.dumps(system, ensure_ascii=False)) + own


def filling_turns(template: str, before: str, after: str) -> str:
    """Return a chat template that first puts each user's text between these two."""
    texts = {"BEFORE": before, "AFTER": after}
    spelt = re.sub("BEFORE|AFTER", lambda n: json.dumps(texts[n[0]], ensure_ascii=False), _FILLING)
    return spelt + template


def _check_location(name: str) -> None:
    folder = Path(name)
    if folder.is_dir():
        if not has_tokenizer(folder):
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
            f"{name} is not a folder here, and the Hub did not give its tokenizer. "
            f"See model_id and tokenizer.\n{hub.cause_of(error)}"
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
