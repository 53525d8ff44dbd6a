"""The server that one would write first: FastAPI round transformers, a request at a time."""

import base64
import io
import sys
import threading

import torch
import transformers as hf
import uvicorn
from fastapi import FastAPI
from PIL import Image

name, port = sys.argv[1:]
tower, processor = (
    hf.SiglipVisionModel.from_pretrained(name),
    hf.SiglipImageProcessorPil.from_pretrained(name),
)
app, turn = FastAPI(), threading.Lock()


@app.post("/v1/embeddings")
def embeddings(body: dict) -> dict:
    images = [Image.open(io.BytesIO(base64.b64decode(uri.split(",")[1]))) for uri in body["input"]]
    inputs = processor(images, return_tensors="pt")
    with turn, torch.inference_mode():
        vectors = torch.nn.functional.normalize(tower(**inputs).pooler_output)
    return {"data": [{"embedding": vector} for vector in vectors.tolist()]}


uvicorn.run(app, port=int(port), log_level="warning")
