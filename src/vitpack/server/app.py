"""The routes."""

import asyncio
import base64
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import prometheus_client
from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from vitpack.dtypes import HostArray, name_of
from vitpack.engine import label_texts
from vitpack.errors import InputError, VitpackError
from vitpack.installation import distribution
from vitpack.server import wire
from vitpack.server.cache import Result
from vitpack.server.failure import error_response
from vitpack.server.gate import Gate
from vitpack.server.service import Service
from vitpack.tensor_files import safetensors_saved, torch_saved

_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error, in OpenAI's form."}}


def make_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="vitpack",
        version=distribution()[1],
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    routers = _model_routes(service), _status_routes(service)
    for router in routers:
        app.include_router(router)
    for kind in (VitpackError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)
    paths = {getattr(route, "path", "") for router in routers for route in router.routes}
    app.add_middleware(Gate, settings=service.settings, metrics=service.metrics, routes=paths)
    return app


def _model_routes(service: Service) -> APIRouter:
    router = APIRouter(responses=_ERRORS)

    @router.post("/v1/embeddings", response_model=wire.Listing)
    @router.post("/embeddings", include_in_schema=False)
    async def embeddings(request: wire.EmbeddingRequest) -> Response:
        name = service.resolve(request.model)
        if request.dimensions not in (None, 0, dim := service.models[name].info.dim()):
            raise InputError(
                f"dimensions must be {dim} or left out: the model's vectors cannot be cut"
                if dim
                else "dimensions must be left out: the model has no pooled output"
            )
        results = await service.results(name, request.inputs(), request.normalize is not False)

        def entry(index: int, vector: Any) -> wire.Embedding:
            packed = request.encoding_format == "base64"
            values = _base64(vector.astype("<f4").tobytes()) if packed else vector.tolist()
            return wire.Embedding(index=index, embedding=values)

        return await _listing(name, results, entry)

    @router.post("/v1/classify", response_model=wire.Listing)
    async def classify(request: wire.ClassifyRequest) -> Response:
        name, texts = service.resolve(request.model), label_texts(request.labels, request.template)
        labels = np.stack([result.value for result in await service.results(name, texts)])
        images = await service.results(name, request.inputs())

        def entry(index: int, vector: Any) -> wire.Classification:
            scores = service.models[name].info.scorer()(labels, vector)
            best = request.labels[int(scores.argmax())]
            return wire.Classification(index=index, label=best, scores=scores.tolist())

        return await _listing(name, images, entry)

    @router.post("/v1/features", response_model=wire.Listing)
    async def features(request: wire.FeaturesRequest) -> Response:
        name = service.resolve(request.model)
        wanted = service.models[name].info.images.features(
            request.layers, request.select, request.final_norm
        )
        results = await service.results(name, request.inputs(), features=wanted)
        if request.encoding_format == "safetensors":
            tensors = {str(index): result.value for index, result in enumerate(results)}
            body = await asyncio.to_thread(safetensors_saved, tensors, {"model": name})
            return Response(body, media_type="application/octet-stream")
        return await _listing(name, results, _features_entry)

    return router


def _status_routes(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    @router.get("/v1/models")
    @router.get("/models", include_in_schema=False)
    async def models() -> wire.ModelList:
        return wire.ModelList(
            data=[wire.ModelCard(id=name, created=started) for name in service.models]
        )

    @router.get("/v1/models/{name:path}", responses=_ERRORS)  # a hub name holds a slash
    @router.get("/models/{name:path}", include_in_schema=False)
    async def model(name: str) -> wire.ModelCard | wire.ModelList:
        if not name:  # the list's address, with a slash at its end
            return await models()
        return wire.ModelCard(id=service.resolve(name), created=started)

    @router.get("/health", responses={503: {"description": "No worker is alive."}})
    async def health() -> Response:
        alive, total = service.workers.alive, service.workers.total
        status = "ok" if alive == total else "degraded" if alive else "dead"
        return JSONResponse(
            {"status": status, "workers": alive, "of": total}, 200 if alive else 503
        )

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _features_entry(index: int, rows: HostArray) -> wire.Features:
    saved = _base64(torch_saved(rows))
    return wire.Features(
        index=index, shape=list(rows.shape), dtype=name_of(rows.dtype), image_embeds=saved
    )


async def _listing(
    name: str, results: Sequence[Result], entry: Callable[[int, Any], Any]
) -> Response:
    def encode() -> str:
        tokens = sum(result.tokens for result in results)
        return wire.Listing(
            id=f"vitpack-{uuid.uuid4().hex}",
            created=int(time.time()),
            model=name,
            data=[entry(index, result.value) for index, result in enumerate(results)],
            usage=wire.Usage(prompt_tokens=tokens, total_tokens=tokens),
        ).model_dump_json()

    return Response(await asyncio.to_thread(encode), media_type="application/json")
