"""One reader for each file format. Each yields rows, and knows nothing of tokens."""
