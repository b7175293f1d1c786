"""The `cpu` target: machine code made in the process by llvmlite."""
