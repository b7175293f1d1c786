"""From a call to compiled code, for models and functions alike."""
