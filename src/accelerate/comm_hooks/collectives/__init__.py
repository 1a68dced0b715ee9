"""All-reduce, reduce-scatter and all-gather of flat tensors. They need a process group, and no model."""
