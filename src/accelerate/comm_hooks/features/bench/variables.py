"""The environment variable by which a script's process knows that `comm-bench` has started it."""

# The value is the folder in which `comm-bench` and the script's process exchange the plan and the status file.
FOLDER_VARIABLE = "ACCELERATE_COMM_BENCH_FOLDER"
