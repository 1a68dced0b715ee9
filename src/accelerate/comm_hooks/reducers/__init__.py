"""The algorithms. Each turns a bucket into jobs that leave the average of the ranks' gradients in it."""
