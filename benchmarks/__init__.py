"""Races against other engines. Run them as modules, from the root of the repository."""
