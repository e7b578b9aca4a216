"""Measurements of speed, memory and quality beside the peers."""
