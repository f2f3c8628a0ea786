"""Writing a set's embeddings to a file: embed.py."""
