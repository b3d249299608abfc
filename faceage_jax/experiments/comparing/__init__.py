"""Compares finished runs. Read `finished_run`, which reads one run, and then `compare`."""
