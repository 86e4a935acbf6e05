"""The frozen base under an adapter: in NF4 or not, and on the device or streamed to it."""
