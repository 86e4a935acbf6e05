"""The commands and their flags. Nothing slow is imported here, so `--help` answers at once."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from datetime import time

from cloud_agents import __version__

JOIN = "CLOUD_AGENTS_JOIN"


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def _port(text: str) -> int:
    if _count(text) >= 2**16:
        raise ArgumentTypeError(f"{text!r} is not a port")
    return int(text)


def _duration(text: str) -> float:
    units, part = {"s": 1, "m": 60, "h": 3600, "d": 86400}, r"(\d{1,4}(?:\.\d+)?) ?([smhd]) ?"
    seconds = sum(float(count) * units[unit] for count, unit in re.findall(part, text))
    if not (re.fullmatch(f"({part}){{1,4}}", text) and seconds):
        raise ArgumentTypeError(f"{text!r} is not a time such as 45m, 2h, 1h30m or 1d")
    return seconds


def _hours(text: str) -> tuple[time, time]:
    if found := re.fullmatch(r"(\d\d?):(\d\d) ?- ?(\d\d?):(\d\d)", text.replace("24:00", "0:00")):
        numbers = [int(each) for each in found.groups()]
        with suppress(ValueError):
            if (start := time(numbers[0], numbers[1])) != (end := time(numbers[2], numbers[3])):
                return start, end
    raise ArgumentTypeError(f"{text!r} is not two different times of day, such as 22:00-07:00")


def _address(text: str) -> str:
    """Parse an address without a login, since the gateway must have none of its own."""
    if not text.startswith(("http://", "https://")) or "@" in text:
        raise ArgumentTypeError("give it as http://host:port, without a login")
    return text


def build_parser() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Each command is the function `run` of the module of its name."""
    parser = ArgumentParser(
        prog="cloud-agents",
        description="Train language models on machines that come and go, and get the same model.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, text: str, first: tuple[str, str] | None = None, nargs: str | None = None
    ) -> ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if first:
            sub.add_argument(first[0], help=first[1], nargs=nargs)
        sub.add_argument("--config", metavar="FILE", help="a YAML file of settings")
        sub.add_argument("overrides", nargs="*", metavar="key=value", help="beats the file")
        return sub

    init = commands.add_parser("init", help="write a commented train.yaml and example data")
    init.add_argument("folder", nargs="?", default=".", help="default: this one")

    train = command("train", "train, or resume a run")
    train.add_argument("--dry-run", action="store_true", help="print the plan and start nothing")
    sweep = command("sweep", "train a run for each combination of KEY=A,B, and compare them")
    for each in (train, sweep):
        each.add_argument("--detach", action="store_true", help="go on without the terminal")

    command("stop", "save and stop a run or a sweep, or take it out of the queue")

    runs = command("runs", "compare the runs in each FOLDER (default: runs), in a table and a page")
    runs.usage = "%(prog)s [FOLDER ...] [--evaluate FILE] [key=value ...] [options]"
    runs.add_argument("--evaluate", metavar="FILE", help="measure each run and the base on it")
    _checkpoint_flag(runs)
    runs.add_argument("--json", action="store_true", help="for programs")

    pool = commands.add_parser(
        "pool",
        help="keep an encrypted pool up for run after run, until stopped",
        description="Without flags, the pool has those of its last start.",
    )
    _address_flags(pool, 6984)

    agent = command("agent", "be one agent, without Ray, until stopped")
    _agent_flags(agent)
    agent.add_argument("--machine", help="the machine's name (default: the host's)")
    agent.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")
    agent.add_argument(
        "--nice", type=int, choices=range(20), metavar="N", help="0 to 19 (default: 10 if joined)"
    )
    agent.add_argument("--shard-dir", metavar="DIR", help="hold shards of checkpoints there")
    agent.add_argument("--shard-gb", type=_amount, metavar="GB", help="default: all that is free")

    launch = command("launch", "run supervised agents on Ray, until stopped")
    _agent_flags(launch)
    launch.add_argument("--agents", type=_count, metavar="N", help="default: one for each GPU")
    launch.add_argument("--ray-address", metavar="A", help="a Ray cluster to place them on")

    pause = commands.add_parser("pause", help="have this machine's agents give their device back")
    pause.add_argument(
        "--for", dest="seconds", type=_duration, metavar="2h", help="default: until resume"
    )
    commands.add_parser("resume", help="have this machine's agents take up work again")

    invite = command("invite", "print a join token for agents", ("name", "a name to revoke it by"))
    invite.add_argument("--url", help="the pool's address as the agents reach it")
    invite.add_argument("--ca-file", metavar="PEM", help="the authority of a private certificate")
    invite.add_argument("--to", metavar="FILE", help="write it there, unless a good one is there")

    command("revoke", "withdraw a join token", ("name", "the name that it was invited by"))

    gateway = commands.add_parser("gateway", help="serve tensors in front of a CouchDB")
    gateway.add_argument("--couchdb", required=True, type=_address, metavar="URL")
    gateway.add_argument("--folder", required=True, help="an empty one, for the tensors")
    gateway.add_argument("--state", metavar="DIR", help="for its authority (default: in --folder)")
    _address_flags(gateway, 5984)
    gateway.set_defaults(listen="127.0.0.1", port=5984)
    gateway.add_argument(
        "--local-port", type=_port, metavar="N", help="in a container: for the host's loopback"
    )
    gateway.add_argument(
        "--login-gb", type=_amount, metavar="GB", help="for one login (default: half the free disk)"
    )

    status = command("status", "show the run, its agents, and what it is waiting for")
    _join_flags(status)
    status.add_argument("--watch", action="store_true", help="keep it current until stopped")
    status.add_argument(
        "--json", action="store_true", help="for programs; with --watch, a line each"
    )

    dashboard = command("dashboard", "serve a live page of the pool on loopback, until stopped")
    _join_flags(dashboard)
    dashboard.add_argument("--port", type=_port, metavar="N", help="default: any free one")

    command("db", "open a finished run's database again, to look at it in Fauxton")

    doctor = command("doctor", "check this machine and its link to the pool")
    _join_flags(doctor)
    doctor.add_argument("--only", choices=["versions", "device", "memory", "disk", "login", "link"])

    export = command("export", "turn a checkpoint into a model or an adapter")
    _checkpoint_flag(export)
    export.add_argument("--to", metavar="FOLDER", help="default: a new folder under output_dir")
    export.add_argument("--adapter", action="store_true", help="the LoRA adapter, not merged")
    export.add_argument(
        "--gguf", nargs="?", const="f16", metavar="TYPE", help="for Ollama: f16, q8_0 or q4_0"
    )
    export.add_argument("--dtype", metavar="D", help="the weights' type: fp32, bf16 or fp16")
    export.add_argument("--push", metavar="USER/NAME", help="also upload it to the Hub")
    export.add_argument("--public", action="store_true", help="make a new Hub model public")

    generate = command("generate", "answer a prompt from a checkpoint", ("prompt", "the text"), "?")
    generate.add_argument("--file", metavar="PROMPTS", help="answer all of these, as JSON Lines")
    chat = command("chat", "talk with a checkpoint")
    chat.add_argument("--temperature", type=_amount, default=0.0, help="default: greedy")
    for each in (generate, chat):
        _checkpoint_flag(each)
        each.add_argument("--max-new-tokens", type=_count, default=256, metavar="N")
        each.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")

    evaluate = command("evaluate", "measure a checkpoint on a FILE, or on the held-out rows")
    evaluate.usage = "%(prog)s [FILE] [--config FILE] [key=value ...] [options]"
    _checkpoint_flag(evaluate)
    evaluate.add_argument("--json", action="store_true", help="for programs")
    for each in (evaluate, runs):
        each.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")
    for each in (evaluate, generate, runs):
        each.add_argument("--pool", action="store_true", help="have the pool's agents do the work")

    audit = command("audit", "replay the steps between two checkpoints, and compare hashes")
    audit.add_argument("--from", dest="start", metavar="C", help="default: the one before --to")
    audit.add_argument("--to", dest="end", metavar="C", default="last", help="default: last")
    audit.add_argument("--device", default="auto", help="cpu, mps, cuda or cuda:N")

    clean = command("clean", "remove a run from the database, or free what a flag names")
    clean.add_argument("--list", action="store_true", help="only say what would go")
    clean.add_argument("--databases", action="store_true", help="the pool's old job databases")
    clean.add_argument(
        "--cache", action="store_true", help="tokens, layers and what else can be made again"
    )
    clean.add_argument("--events", action="store_true", help="each job's times in events.jsonl")
    clean.add_argument("--shard-dir", metavar="DIR", help="a holder's shards of finished runs")
    return parser, dict(commands.choices)


def _address_flags(parser: ArgumentParser, port: int) -> None:
    parser.add_argument("--listen", metavar="ADDRESS", help="0.0.0.0 lets other machines in")
    parser.add_argument("--port", type=_port, metavar="N", help=f"default: {port}")
    parser.add_argument("--url", type=_address, help="its address as other machines reach it")
    parser.add_argument("--cert", metavar="PEM", help="a certificate of your own, for that address")
    parser.add_argument("--key", metavar="PEM", help="its key, if that is a file of its own")
    parser.add_argument("--ca-file", metavar="PEM", help="its authority, if that is a private one")


def _join_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--join", metavar="TOKEN", help="a join token, or a file that holds one")
    parser.add_argument("--url", type=_address, help="the pool's address, if it has moved")
    parser.add_argument("--tensor-store", metavar="S", help="the run's folder or s3:// address")


def _agent_flags(parser: ArgumentParser) -> None:
    _join_flags(parser)
    parser.add_argument("--name", help="a name for people (default: the host's)")
    parser.add_argument("--threads", type=_count, metavar="N", help="default: half the cores")
    parser.add_argument("--memory-gb", type=_amount, metavar="GB", help="default: all that is free")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run models that bring their own code"
    )
    owner = parser.add_argument_group("a machine that is used for other things")
    owner.add_argument("--hours", type=_hours, metavar="22:00-07:00", help="work only then")
    owner.add_argument(
        "--when-idle", action="store_true", help="work only while nothing else wants the device"
    )
    group = parser.add_argument_group("an agent of several devices")
    group.add_argument("--devices", type=_count, metavar="N", help="GPUs, or processes on a CPU")
    group.add_argument("--parallel", choices=["auto", "ddp", "fsdp", "pipeline"])
    group.add_argument("--reduce-fp16", action="store_true", help="ddp: add gradients in fp16")
    group.add_argument(
        "--offload", action="store_true", help="fsdp: keep shards in the CPU's memory"
    )
    group.add_argument(
        "--micro-batches",
        type=lambda text: text if text == "auto" else _count(text),
        metavar="N",
        help="pipeline: how many a job is cut into; auto follows the timings and ends bit_exact",
    )


def _checkpoint_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", default="last", metavar="C", help="last, best, a step, a name or a file"
    )
