"""Which strategy a group takes for a run, and whether it can serve the run at all."""

from dataclasses import replace

import torch

from cloud_agents.engine import devices, memory
from cloud_agents.engine.initial import TOKEN_ROWS
from cloud_agents.engine.parallel.options import GroupOptions
from cloud_agents.errors import ConfigError
from cloud_agents.jobs import Run

SHARE_FOR_WEIGHTS = 0.6  # of a device. The rest is for activations.


def choose(options: GroupOptions, run: Run, device: torch.device) -> GroupOptions:
    """Settle the strategy for a run. `ddp` is the fastest, so it is taken wherever it fits."""
    needed, on_cpu = memory.for_weights(run, device), device.type == "cpu"
    room = SHARE_FOR_WEIGHTS * devices.memory(device) / (options.devices if on_cpu else 1)
    muon = run.inner is not None and run.inner.optimizer == "muon"
    needs_ddp = _why_not_split(run)
    if options.parallel == "auto":
        if (needed <= room or needs_ddp) and not options.offload:
            options = replace(options, parallel="ddp")
        elif muon and not options.offload:
            options = replace(options, parallel="pipeline")
        else:
            crowded = needed / options.devices > room and not on_cpu
            options = replace(options, parallel="fsdp", offload=options.offload or crowded)

    _require_able(options, run, muon=muon)
    copies = options.devices if options.parallel == "ddp" else 1
    if on_cpu or options.offload:
        devices.require_room(needed * copies, torch.device("cpu"))
    else:
        devices.require_room(needed * copies // options.devices, device)
    return options


def _why_not_split(run: Run) -> str | None:
    if run.recipe.quantization != "none":
        return "a base in NF4 cannot be split over devices"
    if any(name.endswith(TOKEN_ROWS) for name in run.layout):
        return "a model that is split cannot train added tokens beside an adapter"
    return "a model that is split cannot write answers" if run.generates else None


def _require_able(options: GroupOptions, run: Run, *, muon: bool) -> None:
    if options.parallel != "ddp" and (reason := _why_not_split(run)):
        raise ConfigError(f"{reason}. Give --parallel ddp")
    if options.parallel != "ddp" and muon and run.recipe.router_aux_loss_coef:
        raise ConfigError(
            "only ddp can run both Muon and a router's loss. Train with local.optimizer=adamw"
        )
    if options.parallel == "fsdp" and muon:
        raise ConfigError(
            "Muon needs whole matrices, and fsdp cuts them. Give --parallel pipeline, "
            "or train with local.optimizer=adamw"
        )
    if options.parallel == "pipeline" and run.recipe.router_aux_loss_coef:
        raise ConfigError("the router's loss needs all layers in one process. Give --parallel fsdp")


def devices_for(count: int, first: torch.device) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * count
    if first.type != "cuda":
        raise ConfigError(f"--devices and --parallel need cuda or cpu, not {first.type}")
    if (present := torch.cuda.device_count()) < first.index + count:
        raise ConfigError(f"--devices {count} from {first} on: this machine has {present} GPU(s)")
    return [torch.device("cuda", first.index + number) for number in range(count)]
