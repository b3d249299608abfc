"""The process that a command runs in: its memory, threads, compiler options and errors."""
