"""Python functions to IR, by running them on arrays that record what is done to them."""

from cellfuse.frontend.python import indexing, numpy_functions, ufuncs  # noqa: F401 (fill the table)
