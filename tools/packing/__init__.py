"""The parts of tools/prepare.py."""
