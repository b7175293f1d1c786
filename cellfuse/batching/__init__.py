"""Many items in one call: the streams of a pool, the frames of a recording, or independent requests."""
