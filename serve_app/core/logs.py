"""Forebay's log inside a gateway, a host, a worker or the controller."""

import logging
import os

LOG_COPY_VARIABLE = "FOREBAY_LOG_FILE"


def start_logging() -> None:
    """Write to standard error, which Ray keeps, and to the file that `forebay up` follows."""
    logger = logging.getLogger("forebay")
    if logger.handlers:
        return
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if copy := os.environ.get(LOG_COPY_VARIABLE):
        handlers.append(logging.FileHandler(copy))
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
