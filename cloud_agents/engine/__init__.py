"""A model on devices: building it, computing its gradients and updating its weights."""
