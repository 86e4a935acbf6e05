"""`cloud-agents generate`"""

from argparse import Namespace

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.cli.arguments import settings_of
from cloud_agents.cli.export import open_checkpoint
from cloud_agents.data import encode_prompt
from cloud_agents.engine.devices import choose_device
from cloud_agents.engine.generation import answer
from cloud_agents.errors import ConfigError
from cloud_agents.reporting.console import plain


def run(arguments: Namespace) -> None:
    config, device = settings_of(arguments), choose_device(arguments.device)
    checkpoint = Checkpoint.read(CheckpointStore(config.output_dir).find(arguments.checkpoint))
    export, tokenizer = open_checkpoint(checkpoint, config)
    chat_template = checkpoint.settings().chat_template
    prompt = encode_prompt(arguments.prompt, tokenizer, chat_template=chat_template)
    if not prompt:
        raise ConfigError("the prompt is empty")
    print(plain(answer(export.model.to(device), tokenizer, prompt, arguments.max_new_tokens)))
