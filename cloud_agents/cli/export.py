"""`cloud-agents export`"""

import re
import shlex
from argparse import Namespace
from pathlib import Path

from huggingface_hub import HfApi

from cloud_agents.cli.arguments import settings_of
from cloud_agents.errors import CloudAgentsError
from cloud_agents.inference.export import export_checkpoint, refuse_dtype


def run(arguments: Namespace) -> None:
    if "=" in (arguments.gguf or ""):  # The flag stood before a setting, and has no value.
        arguments.overrides, arguments.gguf = [arguments.gguf, *arguments.overrides], "f16"
    refuse_dtype(arguments.dtype, adapter=arguments.adapter, gguf=arguments.gguf)
    if arguments.dtype:
        arguments.overrides.append(f"export_dtype={arguments.dtype}")
    config, gguf = settings_of(arguments), arguments.gguf and arguments.gguf.lower()
    step, target, files = export_checkpoint(
        config, arguments.checkpoint, arguments.to, adapter=arguments.adapter, gguf=gguf
    )
    print(f"Exported step {step} to {target}")
    if gguf:
        named = target.name if arguments.to else config.name
        name = re.sub(r"[^a-z0-9]+", "-", named.lower()).strip("-")[:60] or "my-model"
        print(
            f"For Ollama: {shlex.join(['ollama', 'create', name, '-f', str(target / 'Modelfile')])}"
        )
    if arguments.push:
        _push(target, files, arguments.push, private=not arguments.public)


def _push(folder: Path, files: list[Path], repository: str, *, private: bool) -> None:
    """Upload the export's own files, and none of the user's beside them."""
    api, names = HfApi(), [path.relative_to(folder).as_posix() for path in files]
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, allow_patterns=names)
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        raise CloudAgentsError(
            f"the Hub did not take {repository}: {' '.join(str(error).split())}\n"
            f"Check the name, and log in with `hf auth login`. The export stays in {folder}."
        ) from None
    print(f"Pushed it to {url}")
