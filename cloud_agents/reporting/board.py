"""TensorBoard's event files, written from `metrics.jsonl`."""

from torch.utils.tensorboard import SummaryWriter

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import METRICS, Tail, figures

FOLDER = "tensorboard"


class Board:
    """Writes the event files anew in each term, so that a resumed run shows no step twice."""

    def __init__(self, folder: TermFolder) -> None:
        for earlier in (folder.root / FOLDER).glob("events.out.tfevents.*"):
            folder.remove(earlier)
        self._writer, self._tail = SummaryWriter(folder.root / FOLDER), Tail(folder.root / METRICS)

    def catch_up(self) -> None:
        for line in self._tail.new_lines():
            for name, value in figures(line).items():
                self._writer.add_scalar(name, value, line["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
