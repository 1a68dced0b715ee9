"""Has replicas meet at the last step of transformers' Trainer, which may stop in the middle of a pass."""

import traceback

from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .replicas import local_steps_of


class _MeetAtLastStep(TrainerCallback):
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, model: nn.Module, **_: object
    ) -> None:
        for steps in local_steps_of(model.parameters()) if control.should_training_stop else ():
            steps.meet()


def meet_when_trainer_stops() -> None:
    """Adds a callback to the Trainer that is preparing a model, if one is. It tells its `Accelerator` nothing else."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if trainer := next((caller for caller in callers if isinstance(caller, Trainer)), None):
        trainer.remove_callback(_MeetAtLastStep)
        trainer.add_callback(_MeetAtLastStep)
