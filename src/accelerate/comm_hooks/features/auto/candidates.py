"""The communication hooks among which the hook `auto` chooses, by timing training steps."""

# The candidates, most exact first, each with the number of bits that it sends for one gradient element.
CANDIDATES = {"no": 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2, "int1": 1}
# The key of `comm_stats` that has the bits of the chosen candidate, or 0 while `auto` searches.
AUTO_BITS = "auto_bits"
