"""Sets up the process. Read `library_call` first. `xla`, `ort`, `allocator` and `parallel` are independent."""
