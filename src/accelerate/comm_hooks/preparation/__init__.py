"""
What `attach` and `Accelerator.prepare` do around a model's hook: check the settings, make the handle, and record it.

Start reading at `handles.py`. `idle.py` tells the user about settings that have nothing to act on.
"""
