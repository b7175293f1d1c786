"""Streams and pools: models whose state is fed back from frame to frame."""

from cellfuse.streaming.finding import find_state
from cellfuse.streaming.pool import Pool
from cellfuse.streaming.stream import Stream

__all__ = ["Pool", "Stream", "find_state"]
