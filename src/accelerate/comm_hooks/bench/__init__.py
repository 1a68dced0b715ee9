"""Times training steps under each hook, for `accelerate comm-bench` and the project's own benchmarks."""
