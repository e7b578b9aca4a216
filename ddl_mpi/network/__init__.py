"""Topology, placement, faults and transport."""
