"""The table of hooks, and the settings that choose one: from Python, flags, variables or the config file."""
