"""
Declares which communication settings exist, and reads their values from wherever the user has set them.

A setting can come from Python, an `accelerate launch` flag, an environment variable or the config file, in that order
of precedence. The result is one frozen `Settings`. Start reading at `settings.py`.

- `schema.py` has the types in which hooks and settings are declared. `table.py` collects all declarations, from the
  optional packages in `features/` and from `cast_hooks.py` and `engine_options.py`.
- `parsing.py` checks the values, and `environment.py` passes them from the launcher to the ranks.
- `fields.py` and `handler.py` implement the communication fields of `DistributedDataParallelKwargs`.
- `custom.py` loads a hook that the user wrote.

Three words recur. A field is a top-level setting, such as `comm_hook`. An option is a key of the field
`comm_state_option`, such as `exclude`. A layer is the dictionary of the fields that one source of settings, such as
the config file, has set.
"""
