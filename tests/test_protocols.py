import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from faceage_jax.data import protocols
from faceage_jax.data.dataset import Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Known
from faceage_jax.errors import UserError


def protocol_of(name, rows, near=(), public=True, share=None):
    return protocols.Protocol(name, rows, PhotoGraph.of(rows, near), public, share)


def sides(split):
    return [split[part].tolist() for part in ("train", "val", "test")]


def people_rows(people=20, each=4):
    return [Row(f"{n}.jpg", n % 50, subject=str(n // each), digest=f"d{n}") for n in range(people * each)]


# Few digests and ages, so that identical files turn up across people, with and without equal labels.
messy_rows = st.lists(
    st.builds(
        Row,
        path=st.just("a.jpg"),
        age=st.sampled_from([20.0, 21.0]),
        subject=st.sampled_from([*"abcdefghijkABC", "1", "01"]),
        digest=st.integers(0, 400).map(str),
        fold=st.integers(0, 2),
    ),
    min_size=25,
    max_size=60,
)


@pytest.mark.parametrize("name", ["holdout", "kfold", "lopo", "official", "all", "random"])
@given(messy_rows, st.lists(st.tuples(st.integers(0, 24), st.integers(0, 24)), max_size=3))
def test_no_file_no_near_copy_and_no_person_is_on_two_sides(name, rows, near):
    try:
        protocol = protocol_of(name, rows, near)
        splits = [protocol.split(fold) for fold in range(len(protocol))]
    except UserError:
        assume(False)
    keys = [lambda row: row.digest] + [lambda row: row.subject.lower().lstrip("0")] * (name != "random")
    for split in splits:
        for key in keys:
            found = [{key(rows[index]) for index in part} for part in sides(split)]
            assert len(set.union(*found)) == sum(map(len, found))
        assert all(len(set(split.parts[list(pair)]) & {"train", "val", "test"}) < 2 for pair in near)
        assert all(split.parts)


@pytest.mark.parametrize(("name", "folds"), [("kfold", 5), ("lopo", 20)])
def test_folds_test_every_image_once(name, folds):
    protocol = protocol_of(name, people_rows())
    tested = collections.Counter(index for fold in range(len(protocol)) for index in protocol.split(fold)["test"])
    assert len(protocol) == folds
    assert tested == dict.fromkeys(range(80), 1)


def test_holdout_tests_a_fifth_of_the_people_and_all_tests_nobody():
    holdout, final = (protocol_of(name, people_rows(200)).split(0) for name in ("holdout", "all"))
    assert [len(part) // 4 for part in sides(holdout)] == [144, 16, 40]
    assert [len(part) // 4 for part in sides(final)] == [180, 20, 0]


def test_a_random_split_knows_how_much_it_leaks():
    rows = people_rows(100, each=2)
    protocol = protocol_of("random", rows)
    train, val, test = sides(split := protocol.split(0))
    seen = {index // 2 for index in train + val}
    assert protocol.leaked_share(split) == pytest.approx(sum(index // 2 in seen for index in test) / 40)
    assert protocol.leaked_share(split) > 0.5


def test_two_ids_on_one_file_stay_on_one_side():
    protocol = protocol_of("lopo", [*people_rows(), Row("copy.jpg", 0, subject="5", digest="d0")])
    assert len(protocol) == 19
    assert protocol.split(0)["test"].tolist() == [0, 1, 2, 3, 20, 21, 22, 23]


def test_a_given_split_drops_the_training_copy():
    parts = [("x", "train"), ("x", "test"), ("x", "test"), ("y", "train"), ("y", "val"), ("z", "train")]
    split = protocol_of("official", [Row("a", 1, part=part, digest=digest) for digest, part in parts]).split(0)
    assert sides(split) == [[5], [4], [1, 2]]


def test_a_split_of_ours_keeps_one_copy_or_none():
    rows = [Row("a", age, digest=digest) for digest, age in [("x", 1), ("x", 1), ("y", 1), ("y", 2), ("z", 3)]]
    split = protocol_of("all", rows).split(0)
    assert sorted([*split["train"], *split["val"]]) == [0, 4]


def test_each_fold_draws_its_own_validation_people_from_all_ages():
    rows = [Row("a", n // 4, subject=str(n // 4), digest=str(n)) for n in range(4 * 81)]
    protocol = protocol_of("lopo", rows)
    drawn = [np.unique(protocol.split(fold)["val"] // 4) for fold in range(81)]
    assert len(np.unique(drawn)) == 81
    assert np.abs(np.array(drawn) - np.arange(4, 81, 8)).max() <= 5


@pytest.mark.parametrize(("share", "people"), [(None, 10), (0.05, 4), (0.25, 20), (0, 0)])
def test_the_validation_share(share, people):
    train, val, _ = sides(protocol_of("lopo", people_rows(81), share=share).split(0))
    assert len(val) == 4 * people
    assert len(train) == 4 * (80 - people)


def test_pictures_without_a_face_never_train_and_a_public_test_part_stays_whole():
    rows = [dataclasses.replace(row, face_found=n % 2 == 0) for n, row in enumerate(people_rows())]
    public, own = (sides(protocol_of("holdout", rows, public=public).split(0)) for public in (True, False))
    assert all(rows[index].face_found for index in [*public[0], *own[0], *own[1], *own[2]])
    assert public[2] == sides(protocol_of("holdout", people_rows()).split(0))[2]


@given(st.lists(st.sampled_from(["new", "trained", "validated"]), min_size=30, max_size=30), st.integers(0, 4))
def test_whom_a_source_model_trained_on_never_validates_and_whom_it_saw_is_never_tested(states, fold):
    state = np.repeat(states, 4)
    train, val, test = sides(
        protocol_of("kfold", people_rows(30)).split(fold, Known(state == "trained", state != "new"))
    )
    assert "trained" not in state[val]
    assert set(state[test]) <= {"new"}
    assert (state[val] == "new").sum() <= max(4, (state[train] == "new").sum())


@pytest.mark.parametrize(
    ("name", "rows", "fold", "message"),
    [
        ("lopo", [Row("a", 1, digest=str(n)) for n in range(9)], 0, "does not say who"),
        ("official", people_rows(), 0, "comes with no split"),
        ("kfold", people_rows(), 5, "folds 0 to 4"),
        ("holdout", people_rows(2), 0, "0 photos to train on"),
        ("loo", people_rows(), 0, "Choose from holdout"),
    ],
)
def test_refusals(name, rows, fold, message):
    with pytest.raises(UserError, match=message):
        protocol_of(name, rows).split(fold)
