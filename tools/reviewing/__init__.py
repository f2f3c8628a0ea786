"""The page on which identify.py, tools.cluster and the audit have their results reviewed."""
