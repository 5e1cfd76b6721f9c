"""The progress bar of a long batch."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DELAY = 2.0  # seconds of work before an unasked bar appears


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], Any]]:
    """Yields a function to call, from any thread, with each count of datasets finished."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if wanted is None else wanted):
        yield lambda count: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(total=total, unit=" fits", unit_scale=True, delay=0 if wanted else _DELAY) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
