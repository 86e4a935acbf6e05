"""The two seams, documents and tensors, with their back ends. Nothing here imports torch."""
