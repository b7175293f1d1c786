"""The names of the parts that a stream along time adds to the state, beside its histories."""

POSITION, ENDING, SIZES = "hops so far", "length plus one", "sizes of a block"


def kept_name(name: str) -> str:
    """The name of the state that holds the last value of an input without time."""
    return f"last {name}"
