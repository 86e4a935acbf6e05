"""`cloud-agents export`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from cloud_agents.checkpoints.base import kept_base
from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.export import Export
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.cli.arguments import settings_of
from cloud_agents.config import Settings
from cloud_agents.engine.files import filling, folder_sha256
from cloud_agents.errors import CloudAgentsError, ConfigError, DiskError
from cloud_agents.tensor_ops import TensorOps
from cloud_agents.training.loading import tokenizer_for


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    path = CheckpointStore(config.output_dir).find(arguments.checkpoint)
    checkpoint = Checkpoint.read(path)
    if arguments.adapter and checkpoint.fingerprint.source.recipe.lora is None:
        raise ConfigError("this run trained every weight, so it has no adapter. Drop --adapter.")
    kind, sha256 = "adapter" if arguments.adapter else "model", TensorOps.sha256(checkpoint.weights)
    name = f"{kind}-step-{checkpoint.state.step}-{sha256[:8]}"
    target = Path(arguments.to or config.output_dir / "exports" / name)
    if arguments.to and target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"--to: {target} is not an empty folder. Name a new one.")

    export, _ = open_checkpoint(checkpoint, config)
    try:
        with filling(target.resolve()) as partial:
            (export.write_adapter if arguments.adapter else export.write_model)(partial)
    except OSError as error:
        raise DiskError(f"cannot write {target}: {error.strerror or error}") from None
    print(f"Exported step {checkpoint.state.step} to {target}")
    if arguments.push:
        _push(target, arguments.push, private=not arguments.public)


def open_checkpoint(checkpoint: Checkpoint, config: Settings) -> tuple[Export, Any]:
    """Return its model and tokenizer. Only the user, never the file, can allow a model's code."""
    source = checkpoint.fingerprint.source
    if source.recipe.remote_code and not config.trust_remote_code:
        raise ConfigError("this model brings code of its own. Allow it: trust_remote_code=true")
    stored = checkpoint.settings(trust_remote_code=config.trust_remote_code)
    kept, code = kept_base(config.output_dir), source.recipe.remote_code
    if kept and source.base and folder_sha256(kept, code) == source.base.sha256:
        source.folder, stored = kept, stored.model_copy(update={"model_id": str(kept)})
    tokenizer = tokenizer_for(stored, source.base.commit if source.base else None)
    export = Export(checkpoint.fingerprint, checkpoint.state, checkpoint.weights, tokenizer)
    return export, tokenizer


def _push(folder: Path, repository: str, *, private: bool) -> None:
    api = HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder)
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        raise CloudAgentsError(
            f"the Hub did not take {repository}: {' '.join(str(error).split())}\n"
            f"Check the name, and log in with `hf auth login`. The export stays in {folder}."
        ) from None
    print(f"Pushed it to {url}")
