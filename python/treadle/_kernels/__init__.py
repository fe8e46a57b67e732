"""Kernels that users write, and their schedules."""
