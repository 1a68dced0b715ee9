from accelerate.comm_hooks.features.quantization import FEATURE


CODECS = {hook.name: hook.load()() for hook in FEATURE.hooks}
TRAITS = {}
