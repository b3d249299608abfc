"""Holds prepared data sets, splits them, and serves them as batches.

Read `dataset` first, then `storage` and `shards` for its files, and `demo` for an example. Splits are in `subjects`,
`protocols` and the package `leakage`. Batches are in `pipeline`, which uses `augment` and `input_processes`.
"""
