"""An averager for each family of hooks. It decides what is sent for a bucket of gradients, and keeps any state."""
