"""`cloud-agents train`"""

from argparse import Namespace

from cloud_agents import machine
from cloud_agents.cli.arguments import settings_of
from cloud_agents.cli.entry import interrupt
from cloud_agents.config import Settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.reporting.console import display, plain
from cloud_agents.signals import HANG_UP, on_stop_signals


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    if arguments.dry_run:
        _dry_run(config)
        return
    machine.keep_freed_memory()
    coordinator = Coordinator(config)

    heard: list[int] = []

    def stop(number: int) -> None:
        """Ask for a checkpoint and a stop. A second signal does not wait for it.

        A closing terminal is no sign of impatience, and may send its signal twice.
        """
        if coordinator.loaded is None or (heard and number != HANG_UP):
            interrupt(number)
        heard.append(number)
        coordinator.stop(number)

    on_stop_signals(stop)
    summary = coordinator.train()
    on_stop_signals(interrupt)

    print(f"Trained {summary['steps']} steps. The model is in {config.output_dir / 'model'}")
    print(f"weights_sha256: {summary['weights_sha256']}")
    if not summary["bit_exact"]:
        print(plain(f"It is not bit-exact: {summary['bit_exact_reason']}."))
    if config.show_answers and coordinator.loaded:
        from cloud_agents.reporting.answers import compare_answers

        print("Asking the model, as it was before and as it is now.", flush=True)
        plan, fingerprint, tokenizer = coordinator.loaded
        base = fingerprint.source.folder
        for line in compare_answers(config, plan.corpus.held_out, base, tokenizer):
            print(plain(line))


def _dry_run(config: Settings) -> None:
    """Print the plan, and then whatever `train` would say before it starts."""
    from cloud_agents.reporting.dry_run import describe_run
    from cloud_agents.training.loading import load_run
    from cloud_agents.training.preflight import preflight, require_room_for_an_agent

    with display() as shown:
        plan, fingerprint, tokenizer = load_run(config, shown.tokenising)
        for line in describe_run(config, plan, fingerprint.source, tokenizer):
            print(plain(line), flush=True)
        if not preflight(config, plan, fingerprint):
            require_room_for_an_agent(config, plan, fingerprint.source)
