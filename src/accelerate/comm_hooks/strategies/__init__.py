"""A folder for each kind of parallel training: where its gradients come from, and where the averages go."""
