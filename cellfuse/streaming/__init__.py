"""Streams, pools and batches of requests."""
