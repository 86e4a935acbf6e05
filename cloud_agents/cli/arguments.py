"""What several commands take from their flags: the settings, the pool, an agent's options."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloud_agents.agent.options import AgentOptions
from cloud_agents.checkpoints.identity import claim_identity
from cloud_agents.cli.parser import JOIN
from cloud_agents.config import Settings, load_settings
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.errors import ConfigError
from cloud_agents.pool.address import Address
from cloud_agents.pool.connection import (
    MAX_TOKEN,
    TOKEN_MARK,
    Connection,
    split_login,
    tensor_location,
)
from cloud_agents.pool.discovery import find_pool
from cloud_agents.pool.http import ONLY_TLS
from cloud_agents.system.text import decode

if TYPE_CHECKING:
    import torch

    from cloud_agents.inference.batches import Backend


def settings_of(arguments: Namespace) -> Settings:
    return load_settings(arguments.config, arguments.overrides)


def paths_among(arguments: Namespace) -> list[str]:
    """Take out the words that are no `key=value`. A file's name may have an = in it too."""
    paths = [each for each in arguments.overrides if "=" not in each or os.path.lexists(each)]
    arguments.overrides = [each for each in arguments.overrides if each not in paths]
    return paths


def answer_limit(arguments: Namespace, config: Settings) -> int:
    """Return `--max-new-tokens`, or the setting if it was typed. That of a config is for scores."""
    is_typed = any(each.startswith("max_new_tokens=") for each in arguments.overrides)
    return config.max_new_tokens if is_typed else int(arguments.max_new_tokens)


def token_of(arguments: Namespace) -> str | None:
    named_a_run = arguments.config or any(
        override.startswith(("output_dir=", "couchdb_url=")) for override in arguments.overrides
    )
    is_in_environment = arguments.join == f"${JOIN}" or not (arguments.join or named_a_run)
    return os.environ.get(JOIN) if is_in_environment else arguments.join


def connection_of(arguments: Namespace) -> Connection:
    token = token_of(arguments)
    connection = _joined(token) if token else _of_run(settings_of(arguments))
    if arguments.url:
        connection = connection.at(arguments.url)
    if token and connection.is_in_the_clear:
        raise ConfigError(
            f"this token is for {connection.url}, and {ONLY_TLS}\nInvite this machine anew: on the "
            "pool's machine, run `cloud-agents revoke NAME` and then `cloud-agents invite NAME`."
        )
    if arguments.tensor_store:
        return connection.model_copy(update={"tensors": tensor_location(arguments.tensor_store)})
    return connection


def address_of(arguments: Namespace) -> Address | None:
    given = {key: value for key in Address.model_fields if (value := getattr(arguments, key, None))}
    for name in given.keys() & {"cert", "key", "ca_file"}:
        given[name] = Path(given[name]).expanduser().resolve()
    if "url" in given:
        given["url"] = split_login(given["url"])[0]
    return Address(**given) if given else None


def device_of(arguments: Namespace, config: Settings) -> "torch.device":
    from cloud_agents.engine.devices import choose_device  # Most commands need no torch.

    return choose_device(_device_name(arguments, config))


def backend_of(arguments: Namespace, config: Settings) -> "Backend":
    from cloud_agents.inference.batches import on_device

    if arguments.pool:
        from cloud_agents.pool_inference import on_the_pool

        return on_the_pool(
            config.model_copy(update={"agent_device": _device_name(arguments, config)})
        )
    return on_device(device_of(arguments, config))


def agent_options(arguments: Namespace) -> AgentOptions:
    config = settings_of(arguments)
    given: dict[str, Any] = {name: getattr(arguments, name, None) for name in ("name", "machine")}
    given["device"] = _device_name(arguments, config)
    given["threads"] = arguments.threads or config.agent_threads
    given["memory_gb"] = arguments.memory_gb or config.agent_memory_gb
    given["trust_remote_code"] = arguments.trust_remote_code or config.trust_remote_code
    given["group"] = _group_options(arguments, config)
    given |= {"hours": arguments.hours, "when_idle": arguments.when_idle}
    if arguments.when_idle and given["group"].is_group:
        raise ConfigError("--when-idle is for one device. Start one agent for each device.")
    if folder := getattr(arguments, "shard_dir", None):
        given["shard_dir"] = Path(folder).expanduser()
        given["shard_bytes"] = arguments.shard_gb and round(arguments.shard_gb * 1e9)
    elif getattr(arguments, "shard_gb", None):
        raise ConfigError("--shard-gb limits --shard-dir. Give that too.")
    return AgentOptions(**{name: value for name, value in given.items() if value})


def _device_name(arguments: Namespace, config: Settings) -> str:
    flag: str = getattr(arguments, "device", "auto")
    return config.agent_device if flag == "auto" else flag


def _group_options(arguments: Namespace, config: Settings) -> GroupOptions:
    parallel = arguments.parallel or config.agent_parallel
    flags = {"reduce_fp16": "ddp", "offload": "fsdp", "micro_batches": "pipeline"}
    for flag, strategy in flags.items():
        if getattr(arguments, flag) and parallel != strategy:
            raise ConfigError(f"--{flag.replace('_', '-')} needs --parallel {strategy}")
    more = {flag: getattr(arguments, flag) for flag in flags}
    return GroupOptions(arguments.devices or config.agent_devices, parallel, **more)


def _of_run(config: Settings) -> Connection:
    with suppress(ConfigError):  # A folder that we may only read can still be watched.
        claim_identity(config.output_dir)
    return find_pool(config)


def _joined(token: str) -> Connection:
    if TOKEN_MARK.match(token.strip()):
        return Connection.from_token(token)
    try:
        with Path(token).open("rb") as file:
            return Connection.from_token(decode(file.read(MAX_TOKEN)))
    except OSError:
        # The text may be a mistyped secret, so it is not repeated.
        raise ConfigError(
            "--join takes a token, which begins with ca1. or ca2., or a file that holds one"
        ) from None
