"""
Gradient communication for DDP. Each layer knows only the ones below it:

    session -> attachment -> reducer -> executor and codec

Nothing here imports the rest of accelerate, and `import accelerate` loads only `fields`.
"""
