"""What a device has turned out not to be able to do."""

from dataclasses import dataclass

OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


@dataclass
class Limits:
    """`rows` is the most in one pass, once more did not fit."""

    rows: int | None = None
    deterministic: bool = True

    def tighten(self, error: Exception, rows: int) -> bool:
        """Whether a pass of so many rows is worth another try after this error."""
        full = isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY)
        if full and (rows := self.rows or rows) > 1:
            self.rows = rows // 2
        elif "deterministic implementation" in str(error) and self.deterministic:
            self.deterministic = False
        else:
            return False
        return True
