"""Decodes photos and videos, and detects and aligns the faces in them. `prepare` and `predict` share this code.

Read the modules in the order in which a photo passes them: `listing`, `decode` (with `hdr`), `detect` (with `box`,
`yunet`, `fast_yunet`, `second_look` and `symmetry`), `align`, `neighbours`, `quality` and `crops`. A video also passes
`video` and `tracking`.
"""
