"""`cloud-agents train`"""

import signal
from argparse import Namespace

from cloud_agents import machine
from cloud_agents.cli.arguments import settings_of
from cloud_agents.cli.entry import SIGNALS, interrupt
from cloud_agents.config import Settings
from cloud_agents.coordinator import Coordinator
from cloud_agents.reporting.console import display, plain


def run(arguments: Namespace) -> None:
    config = settings_of(arguments)
    if arguments.dry_run:
        _dry_run(config)
        return
    machine.keep_freed_memory()
    coordinator = Coordinator(config)

    def stop(number: int, _: object) -> None:
        """Ask for a checkpoint and a stop. A second signal does not wait for it."""
        _handle(interrupt)
        if coordinator.loaded is None:
            interrupt(number)
        coordinator.stop(number)

    _handle(stop)
    summary = coordinator.train()
    _handle(interrupt)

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


def _handle(handler: "signal._HANDLER") -> None:
    for number in SIGNALS:
        signal.signal(number, handler)


def _dry_run(config: Settings) -> None:
    from cloud_agents.reporting.dry_run import describe_run
    from cloud_agents.training.loading import load_run

    with display() as shown:
        plan, fingerprint, tokenizer = load_run(config, shown.tokenising)
    for line in describe_run(config, plan, fingerprint.source, tokenizer):
        print(plain(line))
