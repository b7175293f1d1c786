"""The tensor IR: sizes, primitives, builders, the reference interpreter and passes."""
