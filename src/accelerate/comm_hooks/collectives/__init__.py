"""All-reduce and reduce-scatter of flat tensors in any codec. They need a process group, and no model."""
