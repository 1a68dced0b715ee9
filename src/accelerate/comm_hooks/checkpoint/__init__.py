"""
Saves the state of communication hooks, such as PowerSGD's error feedback, in checkpoints, and restores it.

Start reading at `optimizers.py`: hook state normally travels in the state dict of the prepared optimizer. `folder.py`
handles `Accelerator.save_state` and `load_state`, which use an extra file for the state that no optimizer carries.
`omissions.py` warns when a way of saving leaves hook state out. The stored format is in `averaging/hook_state.py`.
"""
