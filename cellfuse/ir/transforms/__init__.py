"""Transforms that give a graph a new meaning, where passes keep the old one."""
