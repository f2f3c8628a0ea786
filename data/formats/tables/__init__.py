"""Text tables: lists of labelled images, and lists of pairs."""
