"""Reads and writes files. Read `files`, then `buckets`, which it uses. `hub` and `spreadsheet` are independent."""
