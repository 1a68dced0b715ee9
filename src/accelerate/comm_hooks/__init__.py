"""
Gradient communication. Each layer knows only the ones below it:

    session -> checkpoint, report -> strategies -> reducers -> collectives -> runtime, codecs, config

Nothing here imports the rest of accelerate, and `import accelerate` loads only `fields`.
"""
