"""Log lines go to standard error: readable on a terminal, JSON anywhere else."""

import logging
import sys

import structlog

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("ftrl_stream"),
    processors=[structlog.stdlib.filter_by_level, structlog.stdlib.render_to_log_kwargs],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def log_to_stderr(level: int = logging.INFO) -> None:
    """For the command line. A program that imports the package sets up `logging` as it likes."""
    on_terminal = sys.stderr.isatty()
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.processors.TimeStamper(fmt="%H:%M:%S" if on_terminal else "iso"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.format_exc_info,
            ],
            processor=structlog.dev.ConsoleRenderer() if on_terminal else structlog.processors.JSONRenderer(),
        )
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("ftrl_stream").setLevel(level)
