"""What the commands do besides running a model: `check`, `inspect` and `bench`."""
