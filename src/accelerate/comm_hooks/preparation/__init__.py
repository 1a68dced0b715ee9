"""
Holds the steps that `Accelerator.prepare` takes around installing a model's communication hook. `attach`, which
installs a hook without an `Accelerator`, takes them too.

They check that all ranks have the same settings (`agreed_settings.py`), make the model's `Handle`, which is the object
that owns its hook (`handles.py`), and record that handle (`registry.py`). Start reading at `handles.py`.

`idle.py` tells the user about settings that have no effect. `deepspeed.py` passes a 16-bit hook on to DeepSpeed.
"""
