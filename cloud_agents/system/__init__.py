"""This machine and this process: time, threads, files, signals and child processes."""
