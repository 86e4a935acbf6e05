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
        """The first signal in training asks for a checkpoint. A second does not wait for it."""
        _handle(interrupt)
        if coordinator.inputs is None:
            interrupt(number)
        coordinator.stop(number)

    _handle(stop)
    summary = coordinator.train()
    _handle(interrupt)

    print(f"Trained {summary['steps']} steps. The model is in {config.output_dir / 'model'}")
    print(f"weights_sha256: {summary['weights_sha256']}")
    if not summary["bit_exact"]:
        print(plain(f"It is not bit-exact: {summary['bit_exact_reason']}."))
    if config.show_answers and coordinator.inputs:
        from cloud_agents.reporting.answers import compare_answers

        print("Asking the model, as it was before and as it is now.", flush=True)
        for line in compare_answers(coordinator.inputs):
            print(plain(line))


def _handle(handler: "signal._HANDLER") -> None:
    for number in SIGNALS:
        signal.signal(number, handler)


def _dry_run(config: Settings) -> None:
    from cloud_agents.reporting.dry_run import describe_run
    from cloud_agents.training.inputs import Inputs

    with display() as shown:
        inputs = Inputs.load(config, shown.tokenising)
    for line in describe_run(inputs):
        print(plain(line))
