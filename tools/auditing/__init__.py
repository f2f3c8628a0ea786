"""The parts of tools/audit.py."""
