"""Times training steps under each hook, for `accelerate comm-bench` and the project's own benchmarks."""

from ...config.schema import Feature


# It adds only a command, which its patch registers.
FEATURE = Feature()
