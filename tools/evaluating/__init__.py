"""Scoring a model: evaluate.py."""
