"""The gateway: a pool's one address, for documents, Fauxton and chunks."""
