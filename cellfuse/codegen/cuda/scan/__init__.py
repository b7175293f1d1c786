"""Schedules for a loop: one launch a step, or one persistent kernel that keeps the weights on the chip."""
