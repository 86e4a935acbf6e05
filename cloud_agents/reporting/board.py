"""TensorBoard's event files, written from `metrics.jsonl`."""

from torch.utils.tensorboard import SummaryWriter

from cloud_agents.checkpoints.folder import TermFolder
from cloud_agents.checkpoints.journal import METRICS, Tail, figures
from cloud_agents.system.files import listing

FOLDER = "tensorboard"


class Board:
    """Writes the event files anew in each term, so that a resumed run shows no step twice."""

    def __init__(self, folder: TermFolder) -> None:
        place = folder.root / FOLDER
        for earlier in listing(place):
            folder.remove(earlier)
        others = set(listing(place))
        self._writer, self._tail = SummaryWriter(place), Tail(folder.root / METRICS)
        self._writer.flush()
        for path in set(listing(place)) - others:
            folder.files.adopt(path, grows=True)

    def catch_up(self) -> None:
        for line in self._tail.new_lines():
            for name, value in figures(line).items():
                self._writer.add_scalar(name, value, line["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
