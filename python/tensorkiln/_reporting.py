"""Where the library's messages and progress go."""

import logging
import shutil
import sys
import time
from collections.abc import Callable

logger = logging.getLogger("tensorkiln")
ProgressCallback = Callable[[str, float], None]

QUIET_SECONDS = 1.0  # A quick job shows no progress at all.
REDRAW_SECONDS = 0.1
BAR_WIDTH = 24


class Reporter:
    """Shows one job's progress: through the caller's callback, as a bar on a terminal, or as lines in the log."""

    def __init__(self, callback: ProgressCallback | None) -> None:
        self._callback, self._step = callback, ""
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._next_draw, self._drawn = time.monotonic() + QUIET_SECONDS, False

    def log(self, level: int, message: str) -> None:
        self._erase()
        logger.log((logging.DEBUG, logging.INFO, logging.WARNING)[level], "%s", message)

    def progress(self, step: str, fraction: float) -> None:
        if self._callback is not None:
            self._callback(step, fraction)
        elif not self._terminal:
            if step != self._step:
                self._step = step
                logger.info("%s", step)
        elif (now := time.monotonic()) >= self._next_draw:
            self._next_draw, self._drawn = now + REDRAW_SECONDS, True
            line = f"[{'#' * round(fraction * BAR_WIDTH):<{BAR_WIDTH}}] {fraction:4.0%} {step}"
            line = "".join(filter(str.isprintable, line))[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """The engine keeps this object for its later messages, but must not keep the caller's callback alive."""
        self._erase()
        self._callback, self._terminal = None, False

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
