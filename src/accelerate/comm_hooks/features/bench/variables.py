"""The environment variable by which a script's process knows that `comm-bench` has started it."""

# Set in a script that `comm-bench` has started, to the folder through which the two talk.
FOLDER_VARIABLE = "ACCELERATE_COMM_BENCH_FOLDER"
