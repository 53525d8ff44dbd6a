"""Stops a job at a chosen write."""

import itertools

from vitpack.sources.locations import LocalLocation


def stop_at(step, stop, patch):
    """Calls `stop` before the store's write or deletion of this number, and all later ones."""
    steps = itertools.count()
    for name in ("replacing", "delete"):
        real = getattr(LocalLocation, name)

        def counted(place, real=real):
            if next(steps) >= step:
                stop()
            return real(place)

        patch(LocalLocation, name, counted)
