"""What a saved model works out beforehand, so that its first `stream.step` needs no compiler."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from cellfuse.dispatch.conditions import free_axes
from cellfuse.errors import InputError, UnsupportedError
from cellfuse.runtime.arrays import HOST
from cellfuse.streaming.finding import Model
from cellfuse.streaming.stateful import Stateful


def prepare(model: Model) -> None:
    """Finds the pairs, and the first state for each frame that has code of its own."""
    with suppress(InputError, UnsupportedError):  # the model has no state, or needs `state=`
        stateful, inputs = Stateful.of(model, None), model.source.signature.inputs
        for stored in (x.record.conditions for x in model.variants.of("cpu") if x.record):
            shapes = {name: [n for n in axes if isinstance(n, int)] for name, axes in stored.pattern.items()}
            if not free_axes(stored.pattern):
                names = [name for name in inputs if name not in (stateful.state or stateful.possible_state)]
                feed = {x: stored.values.get(x, np.zeros(shapes[x], inputs[x].dtype)) for x in names}
                final = stateful.for_frame(feed)
                final.initial(final.frame.check(feed), HOST)
