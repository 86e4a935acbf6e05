"""`cloud-agents train`"""

from argparse import Namespace
from functools import partial

from cloud_agents.cli.arguments import settings_of
from cloud_agents.cli.detaching import detach, save_on_signals
from cloud_agents.cli.entry import interrupt
from cloud_agents.config import Settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.launch.running import announced
from cloud_agents.pool.accounts import tell_who_sees
from cloud_agents.pool.discovery import standing_pool_for
from cloud_agents.reporting.console import display, plain
from cloud_agents.system import machine
from cloud_agents.system.signals import on_stop_signals


def run(arguments: Namespace) -> int:
    config = settings_of(arguments)
    if arguments.dry_run:
        _dry_run(config)
        return 0
    if arguments.detach:
        return detach(arguments, config.output_dir)
    machine.keep_freed_memory()
    with announced(config.output_dir) as begin:
        coordinator = Coordinator(config, on_begun=partial(begin, config.output_dir))
        save_on_signals(coordinator)
        summary = coordinator.train()
    on_stop_signals(interrupt)

    result = (coordinator.loaded.plan.config if coordinator.loaded else config).exports[-1]
    print(f"Trained {summary['steps']} steps. The {result} is in {config.output_dir / result}")
    print(f"weights_sha256: {summary['weights_sha256']}")
    if not summary["bit_exact"]:
        print(plain(f"It is not bit-exact: {summary['bit_exact_reason']}."))
    if config.show_answers and coordinator.loaded:
        from cloud_agents.reporting.answers import compare_answers

        print("Asking the model, as it was before and as it is now.", flush=True)
        plan, fingerprint, tokenizer = coordinator.loaded
        for line in compare_answers(
            plan.config, plan.corpus.held_out, fingerprint.source, tokenizer
        ):
            print(plain(line))
    return 0


def _dry_run(config: Settings) -> None:
    """Print the plan, and then whatever `train` would say before it starts."""
    from cloud_agents.reporting.dry_run import describe_run
    from cloud_agents.reporting.trackers import require_trackers
    from cloud_agents.training.loading import load_run
    from cloud_agents.training.memory import require_fit
    from cloud_agents.training.preflight import preflight

    with display() as shown:
        require_trackers(config)
        if standing := standing_pool_for(config, of_run=True):
            tell_who_sees(standing)
        plan, fingerprint, tokenizer = load_run(config, shown.tokenising, dry=True)
        config, source = plan.config, fingerprint.source
        for line in describe_run(config, plan, source, tokenizer):
            print(plain(line), flush=True)
        if not preflight(config, plan, fingerprint):
            alone = not (standing or config.couchdb_url)
            require_fit(config, source, plan, alone=alone)
