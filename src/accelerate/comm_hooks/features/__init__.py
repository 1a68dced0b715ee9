"""
The optional features that build on the core of `comm_hooks`, one in each folder.

To read a feature, start at its `__init__.py`, which declares the feature's hooks and settings in a `Feature` named
`FEATURE`. `accelerate launch` imports these declarations, so they import the implementation only when it is needed.
`config/table.py` lists the features.
"""
