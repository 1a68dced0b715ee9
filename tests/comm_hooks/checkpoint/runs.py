"""Short runs that load and save."""

from ..ranks import messages
from ..training import hook_state_of, prepared_mlp, train, weights_of


KEY = "ddp_comm_state"


def leg(fields, steps, load=None, save=None):
    with messages() as said:
        accelerator, model, optimizer = prepared_mlp(fields)
        if load:
            accelerator.load_state(load)
    loaded = hook_state_of(optimizer)
    train(accelerator, model, optimizer, steps)
    if save:
        accelerator.save_state(save)
    return {"weights": weights_of(model), "said": said, "loaded": loaded, "final": hook_state_of(optimizer)}
