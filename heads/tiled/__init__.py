"""The fast engine: a branch's forward pass, gradient and update, one tile of classes at a time."""
