"""The parts of tools/cluster.py."""
