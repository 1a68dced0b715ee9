"""
Cuts the fork into a series for upstream, in which each patch adds one feature and leaves a working library.

The repository holds only the final state of our files. Each earlier state is derived from the next, by undoing a *cut*
from `patches/cuts/`, and then dropping the code that nothing uses yet. CONTRIBUTING.md describes the format.
"""

# The text of some files, by their paths in upstream's repository.
Files = dict[str, str]
