"""From what --checkpoint names to a model that embeds images."""
