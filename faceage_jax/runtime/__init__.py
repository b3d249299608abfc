"""Sets up the process. Read `library_call` first. `xla`, `allocator` and `parallel` are independent."""
