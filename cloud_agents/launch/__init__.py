"""Starting what a run needs on this machine: the embedded database, and agents on Ray."""
