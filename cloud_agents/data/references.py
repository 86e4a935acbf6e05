"""Checks a file's references before the run, with the built-in scores that will read them."""

from collections.abc import Sequence

from cloud_agents.data.notes import Place
from cloud_agents.data.readers.record import ReadContext
from cloud_agents.data.rows import Row
from cloud_agents.scores.answer_value import decimal_mark, is_ambiguous
from cloud_agents.scores.parsers import READINGS


class ReferenceCheck:
    """Reports those that a score cannot read, and refuses a number that may be misread."""

    def __init__(self, scores: Sequence[str], reading: ReadContext) -> None:
        self._scores, self._reading = scores, reading
        self._marks: dict[str | None, tuple[Place, str]] = {}
        self._ambiguous: tuple[Place, str] | None = None

    def see(self, reference: str | None, row: Row) -> None:
        for name in self._scores:
            if READINGS[name].wanted(reference) is None:
                row.notes.add(f"not judged by {name}, having no reference that it can read")
        if reference and "number" in self._scores:
            self._marks.setdefault(decimal_mark(reference), (row.place, reference))
            if not self._ambiguous and is_ambiguous(reference):
                self._ambiguous = row.place, reference

    def finish(self) -> None:
        """Refuse such as 1.234 or 1,234 in a file that seems to have decimal commas."""
        if "," in self._marks:
            sign = '{} has a decimal comma, in "{}"'.format(*self._marks[","])
        elif "." not in self._marks and self._reading.notes.has_semicolons:
            sign = "files with semicolons often have decimal commas"
        else:
            return
        if self._ambiguous:
            place, text = self._ambiguous
            raise self._reading.error(
                place,
                f'the reference "{text}" may have a decimal mark or a separator of thousands, '
                f"since {sign}. Write the numbers as 1234 and 2.5, in a file with commas.",
            )
