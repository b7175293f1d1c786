"""Decides how a program runs: loop order, tiles, the layout of weights, and threads. It writes no code."""
