"""A replica's HTTP routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ftrl_stream.serving.instances import InstanceError
from ftrl_stream.serving.protocol import MAX_BODY_BYTES, Answer, Problem, Refusal, openapi, parse_query
from ftrl_stream.serving.replica import Replica

_UNREADY = "No model is loaded yet."


def make_app(replica: Replica, registry: CollectorRegistry) -> Starlette:
    """`registry` has the metrics of all workers. The replica is closed when the app ends."""

    # Scoring runs on the event loop: handing a usual request to a thread takes longer than answering it.
    async def predict(request: Request) -> Response:
        began_s = time.perf_counter()
        try:
            response = json_response(_answer(replica, await read_body(request)))
        except Refusal as refusal:
            response = json_response(refusal.problem, refusal.status)
        replica.tally()
        replica.metrics.answered(response.status_code, time.perf_counter() - began_s)
        return response

    async def healthz(_request: Request) -> Response:
        return json_response({"status": "ok"})

    async def readyz(_request: Request) -> Response:
        # The next request may go to any worker, so all must be ready.
        if not registry.get_sample_value("ftrl_replica_ready"):
            return json_response(Problem(_UNREADY), 503)
        return json_response({"version": replica.version, "last_example_time": replica.last_example_time})

    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), media_type=content_type)

    async def description(_request: Request) -> Response:
        return json_response(openapi())

    @asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        with replica:
            yield

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/healthz", healthz),
        Route("/readyz", readyz),
        Route("/metrics", metrics),
        Route("/openapi.json", description),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def read_body(request: Request) -> bytes:
    """Raises `Refusal` as soon as the body is known to be too large."""
    chunks, size = [], 0
    declared_size = int(request.headers.get("content-length", 0))
    try:
        if declared_size <= MAX_BODY_BYTES:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    break
    except ClientDisconnect:
        raise Refusal(400, "The body was cut short.") from None
    if max(size, declared_size) > MAX_BODY_BYTES:
        raise Refusal(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Split the request.")
    return b"".join(chunks)


def _answer(replica: Replica, body: bytes) -> Answer:
    instances, context = parse_query(body)
    if replica.version is None:
        raise Refusal(503, _UNREADY)
    try:
        probabilities, version = replica.predict_with_version(instances, context)
    except InstanceError as error:
        raise Refusal(400, str(error), error.index) from None
    return Answer(probabilities.tolist(), version)
