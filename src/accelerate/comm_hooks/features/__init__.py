"""A folder for each feature. Its `__init__.py` declares a `Feature`, and imports none of the code that it names."""
