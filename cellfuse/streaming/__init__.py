"""Streams, pools and batches of requests: state that is fed back, and items that share a call."""

from cellfuse.streaming.finding import find_pairs, find_state
from cellfuse.streaming.pool import Pool
from cellfuse.streaming.requests import Batcher
from cellfuse.streaming.stream import Stream

__all__ = ["Batcher", "Pool", "Stream", "find_pairs", "find_state"]
