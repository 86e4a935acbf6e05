"""From a run's checkpoint to a model, an adapter or a GGUF file in a folder of the user's."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from cloud_agents.checkpoints.checkpoint import Checkpoint, PagedTensors
from cloud_agents.checkpoints.export import Export, export_dtype
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.config import Settings
from cloud_agents.errors import ConfigError, DiskError
from cloud_agents.system.files import atomic_folder
from cloud_agents.training.loading import open_checkpoint

GGUF_TYPES = ("f16", "q8_0", "q4_0")


class Exported(NamedTuple):
    step: int
    folder: Path


def export_checkpoint(
    config: Settings, which: str, to: str | Path | None, *, adapter: bool, gguf: str | None
) -> Exported:
    _check(to, adapter=adapter, gguf=gguf)
    checkpoint = Checkpoint.read(CheckpointStore(config.output_dir).find(which), frugal=True)
    if adapter and checkpoint.fingerprint.source.recipe.lora is None:
        raise ConfigError("this run trained every weight, so it has no adapter. Drop --adapter.")
    stored, source, tokenizer = open_checkpoint(checkpoint, config)
    state, weights = checkpoint.state, PagedTensors(checkpoint.weights)
    export = Export(stored, checkpoint.fingerprint, state, weights, tokenizer)
    kind = f"gguf-{gguf}" if gguf else "adapter" if adapter else "model"
    name = f"{kind}-step-{state.step}-{export.sha256[:8]}"
    target = Path(to or config.output_dir / "exports" / name).expanduser()
    try:
        if gguf:
            from cloud_agents.checkpoints.gguf.writer import write_gguf

            write_gguf(export, gguf, config.name, target)
        else:
            with atomic_folder(target.resolve()) as partial:
                if adapter:
                    export.write_adapter(partial)
                else:
                    precision = config.export_dtype or stored.export_dtype
                    export.write_model(partial, export_dtype(source.recipe, precision))
    except OSError as error:
        raise DiskError(f"cannot write {target}: {error.strerror or error}") from None
    return Exported(state.step, target)


def refuse_dtype(dtype: str | None, *, adapter: bool, gguf: str | None) -> None:
    """Refuse a type that was asked for and would not apply. The setting alone is no such wish."""
    if dtype and (gguf or adapter):
        raise ConfigError(
            "--dtype is for a merged folder. An adapter is fp32, and --gguf takes a type."
        )


def _check(to: str | Path | None, *, adapter: bool, gguf: str | None) -> None:
    if gguf and gguf not in GGUF_TYPES:
        raise ConfigError(f"--gguf takes {', '.join(GGUF_TYPES)}, not {gguf}")
    if gguf and adapter:
        raise ConfigError("a GGUF file has the adapter merged in. Drop --adapter, or --gguf.")
    if gguf and not find_spec("gguf"):
        raise ConfigError("--gguf needs the gguf package. Run: pip install 'cloud-agents[gguf]'")
    if to and (target := Path(to).expanduser()).exists():
        earlier = gguf and (target / "model.gguf").exists()
        if target.is_file() or (any(target.iterdir()) and not earlier):
            raise ConfigError(f"--to: {target} is not an empty folder. Name a new one.")
