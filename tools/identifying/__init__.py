"""Putting names to new images: a gallery, its threshold, its file and the results."""
