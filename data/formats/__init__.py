"""One reader for each kind of data set. recognize.py chooses among them."""
