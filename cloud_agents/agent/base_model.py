"""Getting the frozen base model: from this machine, from the Hub, or through the pool."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from cloud_agents.agent.heartbeat import ProgressCounter
from cloud_agents.agent.options import AgentOptions
from cloud_agents.engine import files
from cloud_agents.errors import BadResultError, ConfigError
from cloud_agents.jobs import Base, BaseFiles, Recipe, Run
from cloud_agents.system.files import atomic_folder
from cloud_agents.transport.chunks import CHUNK_BYTES
from cloud_agents.transport.tensors import Tensors

log = logging.getLogger(__name__)


def obtain_base(
    recipe: Recipe,
    options: AgentOptions,
    ask_pool: Callable[[str], BaseFiles],
    tensors: Tensors,
    counter: ProgressCounter,
) -> Path | None:
    """Return the folder of the base model, checked against the recipe's hash."""
    if recipe.remote_code and not options.trust_remote_code:
        raise ConfigError(
            "the run's model brings code of its own. To allow that, start the agent with "
            "--trust-remote-code"
        )
    if recipe.base is None:
        return None
    base, with_code = recipe.base, recipe.remote_code
    for folder in _places(base, options, with_code, counter):
        if folder.is_dir() and files.folder_sha256(folder, with_code) == base.sha256:
            return folder

    log.info("Receiving the base model through the pool.")
    folder = files.cached_folder(base.sha256)
    shutil.rmtree(folder, ignore_errors=True)
    with atomic_folder(folder) as partial:
        for name, manifest in ask_pool(base.sha256).files.items():
            if not files.is_model_file(name, with_code):
                raise BadResultError(f"the pool offers {name!r}, which is not a model's file")
            chunks = math.ceil(manifest.length / CHUNK_BYTES)
            with counter.downloading("the base model", manifest.length, chunks) as progress:
                tensors.get_file(manifest, partial / name, progress)
        if files.folder_sha256(partial, with_code) != base.sha256:
            raise BadResultError("the base model from the pool has the wrong hash")
    return folder


def require_disk_for_base(run: Run, options: AgentOptions, for_layers: int) -> None:
    """Refuse a run whose base this machine lacks and cannot store, beside the layer cache."""
    base, of_the_hub, of_the_pool = run.recipe.base, 0, 0
    if base and not (options.model_folders or files.cached_folder(base.sha256).is_dir()):
        if base.hub_id:
            of_the_hub = files.missing_bytes(
                files.hub_folder(base.hub_id, base.commit), run.base_bytes
            )
        else:
            of_the_pool = run.base_bytes
    files.require_disk(of_the_hub, of_the_pool + for_layers)


def _places(
    base: Base, options: AgentOptions, with_code: bool, counter: ProgressCounter
) -> Iterator[Path]:
    yield from options.model_folders
    yield files.cached_folder(base.sha256)
    if base.hub_id:
        with suppress(ConfigError):
            with counter.downloading("the base model from the Hub"):
                folder = files.download(base.hub_id, base.commit, with_code)
            yield folder
