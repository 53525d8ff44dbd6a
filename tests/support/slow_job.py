"""A job for a test to kill. This module imports little, so that its process starts quickly."""

import os
import time

import vitpack


def slow_job(checkpoint, inputs, store, started):
    """Small batches, frequent commits and slow syncs, so that kills land in every phase."""
    model = vitpack.load(checkpoint, device="cpu", precision="float32", towers=["image"])
    model._engine.ops.token_budget, sync = 60, os.fsync
    os.fsync = lambda descriptor: time.sleep(0.01) or sync(descriptor)
    vitpack.embed_to_store(
        model, inputs, store, commit_seconds=0.01, prune=True, on_progress=lambda _: started.set()
    )
