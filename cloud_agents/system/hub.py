"""Whether to ask the Hugging Face Hub for a model, and why it did not give one."""

import errno
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from threading import Thread
from typing import TypeVar

from huggingface_hub import constants, get_session, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError

ANSWER_SECONDS, REMEMBERED_SECONDS = 3, 60
CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)
LOG_IN = "run `hf auth login`, or set HF_TOKEN"

T = TypeVar("T")


def is_cached(hub_id: str, revision: str | None) -> bool:
    found = (try_to_load_from_cache(hub_id, name, revision=revision) for name in CONFIGS)
    return any(isinstance(path, str) for path in found)


def fetch(hub_id: str, revision: str | None, load: Callable[[bool], T]) -> T:
    """Return `load(local_files_only)`. A cached model does not wait for a Hub that is silent."""
    with suppress(OSError, ValueError):  # Only a part of it is cached, or the id is none.
        if is_cached(hub_id, revision) and not _answers(time.monotonic() // REMEMBERED_SECONDS):
            return load(True)
    return load(False)


def cause_of(error: BaseException) -> str:
    """Return the cause and its remedy. The libraries wrap it in errors of their own."""
    for each in _chain(error):
        status = each.response.status_code if isinstance(each, HfHubHTTPError) else 0
        if isinstance(each, GatedRepoError):
            return f"It is gated. Accept its terms on its page, and {LOG_IN}."
        if isinstance(each, RevisionNotFoundError):
            return "It has no such revision. Check model_revision."
        if status in (401, 403, 404):
            return f"It was not found. Check its spelling. If it is private, {LOG_IN}."
        if status == 429:
            return f"The Hub's rate limit is reached. Wait a few minutes, or {LOG_IN}."
        if status:
            return f"The Hub answered {status}. Try again later."
        if isinstance(each, OSError) and each.errno in OF_THE_DISK:
            place = constants.HF_HUB_CACHE
            return f"{place} cannot be written: {each.strerror}. Fix that, or set HF_HOME."
    *_, first = _chain(error)
    reason = str(first).strip().partition("\n")[0][:200] or type(first).__name__
    return f"Check its spelling and the network ({reason})."


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


@lru_cache(maxsize=1)
def _answers(_minute: float) -> bool:
    """Ask in a thread, since no timeout covers the look-up of a name."""
    status: Future[int] = Future()

    def ask() -> None:
        try:
            status.set_result(
                get_session().head(constants.ENDPOINT, timeout=ANSWER_SECONDS).status_code
            )
        except Exception as error:  # The Hub's client raises those of its HTTP library.
            status.set_exception(error)

    Thread(target=ask, name="hub", daemon=True).start()
    with suppress(Exception):
        return status.result(ANSWER_SECONDS) < 429
    return False
