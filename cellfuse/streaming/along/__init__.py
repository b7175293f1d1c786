"""Streams along an axis of time, for models that take whole sequences."""
