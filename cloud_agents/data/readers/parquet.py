"""Parquet, a batch of rows at a time."""

from collections.abc import Iterator
from typing import IO

from cloud_agents.data.readers.record import RawRow, ReadContext, arrow_record
from cloud_agents.errors import DataError

_BATCH_ROWS = 64


def read_parquet(stream: IO[bytes], reading: ReadContext) -> Iterator[RawRow]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_BATCH_ROWS, use_threads=False)
        rows = (cells for batch in batches for cells in batch.to_pylist())
        for number, cells in enumerate(rows, start=1):
            yield arrow_record(number, cells)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(
            f"{reading.name} is not a Parquet file that can be read ({error}). "
            "Export or download it again."
        ) from error
