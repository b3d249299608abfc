"""Turns a folder or a table of photos into a stored data set.

Read `prepare` first, then `source`, which defines what a reader returns. The readers are `public_sets`, and for a
user's photos `own_photos` and `folders`, which use `table`, `workbook`, `columns` and `labels`. Then read
`store`, which aligns each face with `cutting` and reports with `summary`.
"""
