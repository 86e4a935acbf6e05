"""`cloud-agents audit`"""

from argparse import Namespace
from pathlib import Path

from cloud_agents.checkpoints.checkpoint import Checkpoint
from cloud_agents.checkpoints.journal import LEDGER, read_journal
from cloud_agents.checkpoints.store import CheckpointStore
from cloud_agents.cli.arguments import device_of, settings_of
from cloud_agents.config.schema import OBJECTIVE_GROUPS
from cloud_agents.errors import ConfigError
from cloud_agents.reporting.console import plain
from cloud_agents.training.loading import load_run, require_named_code
from cloud_agents.training.replay import replay


def run(arguments: Namespace) -> int:
    given = settings_of(arguments)
    root, device = given.output_dir, device_of(arguments, given)
    end = Checkpoint.read(CheckpointStore(root).find(arguments.end))
    start = _start(root, arguments.start, end.state.step)
    # The files may have moved since. All else is as the checkpoint has it.
    files = {"data", "eval_data", "model_id", "tokenizer", "rewards", *OBJECTIVE_GROUPS}
    moved = given.model_fields_set & files
    kept = given.model_dump(include=moved | {"output_dir", "trust_remote_code", "reward_timeout"})
    for group in moved.intersection(OBJECTIVE_GROUPS):
        kept[group] = getattr(end.settings(), group).with_keys_of(getattr(given, group))
    config = end.settings(**kept, scores=None)
    require_named_code(config, given)
    plan, fingerprint, _ = load_run(config)
    config = plan.config
    fingerprint.require_continues(end.fingerprint, root)
    agents = {line["step"]: line["agents"] for line in read_journal(root / LEDGER)}

    def report(step: int) -> None:
        jobs = (f"job {index} by {agent}" for index, agent in enumerate(agents.get(step, [])))
        print(plain(f"step {step}: {', '.join(jobs) or 'no record of its agents'}"), flush=True)

    result = replay(config, plan, fingerprint, start, end, device, report)
    print(f"recorded: {result.recorded_sha256}\nreplayed: {result.replayed_sha256}")
    if result.recorded_sha256 == result.replayed_sha256:
        print("The hashes agree.")
        return 0
    print(f"The hashes differ. The weights are {result.distance:.2g} of their movement apart.")
    if result.profile != end.state.profile:
        print(plain(f"The run had the profile {end.state.profile}, and this is {result.profile}."))
    for reason in end.state.inexact:
        print(plain(f"The run is not bit-exact: {reason}."))
    return 1


def _start(root: Path, which: str | None, end: int) -> Checkpoint | None:
    """Return the checkpoint to start from. None stands for the weights before the first step."""
    if which is None:
        earlier = [path for step, path in CheckpointStore(root).by_step().items() if step < end]
        return Checkpoint.read(earlier[-1]) if earlier else None
    if which == "0":
        return None
    start = Checkpoint.read(CheckpointStore(root).find(which))
    if start.state.step >= end:
        raise ConfigError(f"--from is step {start.state.step}, which is not before step {end}")
    return start
