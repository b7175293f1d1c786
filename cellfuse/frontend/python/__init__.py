"""Python functions to IR, by running them on arrays that record what is done to them."""

from cellfuse.frontend.python import applying, arranging, indexing, reducing, ufuncs  # noqa: F401 (fill NUMPY)
