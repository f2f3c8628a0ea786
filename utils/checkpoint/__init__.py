"""The run's folder, and saving and loading its checkpoints."""
