"""The `usb_simis` logger, which writes to standard error unless the application logs to the console itself."""

import logging
import sys

PACKAGE_LOGGER = logging.getLogger("usb_simis")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        root_streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        is_duplicate = PACKAGE_LOGGER.propagate and (sys.stderr in root_streams or sys.stdout in root_streams)
        # A run's logger has its own level, so that log.txt is complete when the console is quiet.
        if PACKAGE_LOGGER.isEnabledFor(record.levelno) and not is_duplicate:
            from .progress import write_line

            write_line(self.format(record))


def install_console_handler() -> None:
    """Show the package's messages of level INFO and above, unless the application has set another level."""
    PACKAGE_LOGGER.addHandler(_ConsoleHandler())
    PACKAGE_LOGGER.setLevel(PACKAGE_LOGGER.level or logging.INFO)
