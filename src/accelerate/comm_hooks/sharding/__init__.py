"""The sharded optimizer: each rank keeps the state of, and steps, a slice of every parameter."""
