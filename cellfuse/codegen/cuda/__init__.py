"""CUDA schedules and source. Nothing here needs a GPU."""
