"""Learning why vLLM's child processes failed to start. vLLM itself only says "see above"."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

QUOTING_LOGGERS = ("vllm.logging_utils.dump_input", "vllm.v1.structured_output.backend_guidance")
"""They log the running requests' schemas after a crash, and a reply that broke its grammar."""


class FirstException(logging.Handler):
    """Writes the first logged exception, of all processes, to a file while its folder exists."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.ERROR)
        self._path = Path(path)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            try:
                with self._path.open("x", encoding="utf-8") as file:
                    file.write(str(error) or type(error).__name__)
            except OSError:
                return  # an earlier exception is there, or the start is over


@contextmanager
def raising_root_cause(logging_config: Any) -> Iterator[None]:
    """Give vLLM's usual logging one more handler. A user's own logging set-up is left alone."""
    from vllm.logger import DEFAULT_LOGGING_CONFIG

    usual = logging_config.configure_logging and logging_config.formatter == "text"
    if logging_config.pylogging_config_file or not usual:
        yield
        return
    with TemporaryDirectory(prefix="forebay-vllm-") as folder:
        cause, settings = Path(folder, "cause"), Path(folder, "logging.json")
        document = deepcopy(DEFAULT_LOGGING_CONFIG)
        document["handlers"]["cause"] = {"()": f"{__name__}.{FirstException.__name__}", "path": str(cause)}
        document["handlers"]["vllm"]["level"] = logging_config.log_level
        document["loggers"]["vllm"] |= {"handlers": ["vllm", "cause"], "level": logging_config.log_level}
        document["loggers"] |= {name: {"level": "CRITICAL"} for name in QUOTING_LOGGERS}
        settings.write_text(json.dumps(document), encoding="utf-8")
        logging_config.pylogging_config_file = str(settings)
        try:
            yield
        except Exception as error:
            if cause.exists():
                raise RuntimeError(cause.read_text(encoding="utf-8")) from error
            raise
