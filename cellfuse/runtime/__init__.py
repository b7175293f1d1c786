"""Runs compiled code on each target, and keeps that code for later processes."""
