"""Embedding a set of images, and scoring it."""
