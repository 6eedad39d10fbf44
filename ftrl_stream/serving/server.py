"""Runs the HTTP replica in one process or in several."""

import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from starlette.applications import Starlette

from ftrl_stream.config import Settings
from ftrl_stream.errors import FtrlError
from ftrl_stream.kafka.faults import RefusedError
from ftrl_stream.logs import log, log_to_stderr
from ftrl_stream.monitoring.replica_metrics import SHARED_FOLDER, registry_of_workers
from ftrl_stream.serving.app import make_app
from ftrl_stream.serving.replica import Replica

UVICORN_OPTIONS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than load balancers keep an idle connection
    "timeout_graceful_shutdown": 10,
}

# uvicorn starts workers afresh, and hands them nothing but the environment.
_WORKER_ORDERS = "FTRL_WORKER_ORDERS"


def run_server(settings: Settings, model_file: Path | None) -> None:
    """Blocks until SIGTERM or SIGINT. Raises `FtrlError`, also if Kafka refuses us before the first model."""
    (host, port), workers = settings.serve.listen, settings.serve.workers
    _check_address(host, port)
    # With several workers too, so that a bad file or setting fails here and not in each of them.
    replica = _open_replica(settings, model_file)
    log.info("Listening", address=f"{host}:{port}", workers=workers)
    with replica, _ended_by_refusal(replica, follows_on=workers == 1):
        if workers == 1:
            uvicorn.run(make_app(replica, replica.registry), host=host, port=port, **UVICORN_OPTIONS)
        else:
            _run_workers(settings, model_file)


@contextmanager
def _ended_by_refusal(replica: Replica, follows_on: bool) -> Iterator[None]:
    """Waiting mends no wrong password, and a server that only stayed unready would hide it."""
    refusals: list[RefusedError] = []

    def watch() -> None:
        with suppress(
            FtrlError
        ):  # The server has ended, or a later snapshot may yet be one that we can read.
            try:
                replica.wait_until_ready(threading.TIMEOUT_MAX)
            except RefusedError as refusal:
                refusals.append(refusal)
                os.kill(os.getpid(), signal.SIGTERM)
        if not follows_on:
            replica.close()

    try:
        threading.Thread(target=watch, name="refusal", daemon=True).start()
        yield
    finally:
        if refusals:
            raise refusals[0]


def _run_workers(settings: Settings, model_file: Path | None) -> None:
    (host, port), workers = settings.serve.listen, settings.serve.workers
    with tempfile.TemporaryDirectory(prefix="ftrl-metrics-") as folder:
        os.environ[SHARED_FOLDER] = folder
        os.environ[_WORKER_ORDERS] = msgspec.json.encode((settings, str(model_file or ""))).decode()
        uvicorn.run(
            f"{__name__}:worker_app", factory=True, workers=workers, host=host, port=port, **UVICORN_OPTIONS
        )


def worker_app() -> Starlette:
    log_to_stderr()
    settings, model_file = msgspec.json.decode(os.environ[_WORKER_ORDERS], type=tuple[Settings, str])
    return make_app(_open_replica(settings, Path(model_file) if model_file else None), registry_of_workers())


def _open_replica(settings: Settings, model_file: Path | None) -> Replica:
    return Replica.from_file(model_file) if model_file else Replica.from_settings(settings)


def _check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise FtrlError(
            f"Cannot listen on {host}:{port}: {error}.\nSet serve.listen to a free address."
        ) from None
