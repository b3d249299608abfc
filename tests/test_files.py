"""Listing and writing files, under any name."""

import os

import hypothesis
from etils import epath
from hypothesis import strategies as st

from faceage_jax import files

odd_names = st.text("ab1[]*?!~ #%{}é\\", min_size=1, max_size=5)


@hypothesis.given(folders=st.sets(odd_names, min_size=2, max_size=4), entries=st.sets(odd_names, max_size=3))
@hypothesis.example(folders={"a[1]", "a1", "a?", "*", "**"}, entries={"b~"})
def test_a_listing_holds_the_entries_of_that_folder_and_no_other(tmp_path_factory, folders, entries):
    root = epath.Path(tmp_path_factory.mktemp("listing"))
    for folder in folders:
        for name in ("other", *(f"shards-{entry}" for entry in entries)):
            os.makedirs(root / folder / name)
    for folder in folders:
        assert files.children(root / folder, "shards-*") == [
            root / folder / f"shards-{name}" for name in sorted(entries)
        ]
        assert files.children(root / folder / "missing") == []
