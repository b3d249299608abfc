"""No route lets a validation or test person into training: another set, a teacher, an ancestor or a sweep."""

import hashlib
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faceage_jax import UserError, train
from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import Dataset, Description, Row
from faceage_jax.data.leakage import near_copies, training_sets
from faceage_jax.data.leakage.graph import PhotoGraph, person_folds
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.leakage.training_sets import TrainingSets
from faceage_jax.data.protocols import Protocol, Split
from faceage_jax.experiments.running import label_audit, one_run
from faceage_jax.experiments.setup import plan
from faceage_jax.faces.align import Alignment
from faceage_jax.scoring import suspicion


def photo(picture, subject="", saved=0, age=30.0, **more):
    """Files of one picture differ in their bytes, and in a few bits of their perceptual hash."""
    return Row(f"{picture}/{saved}", age, subject, digest=f"{picture}/{saved}", **more)


def data_set(name, rows, kind="csv", **description):
    rows = tuple(rows)
    return Dataset(name, Description(kind, "holdout", public=kind != "csv", **description), rows, rows, name)


def hash_of(row):
    picture, saved = row.path.split("/")
    bits = np.frombuffer(hashlib.shake_128(picture.encode()).digest(64), np.uint8).copy()
    bits[[31, 63]] ^= int(saved)
    return bits


@pytest.fixture(autouse=True, scope="module")
def stand_in_hashes():
    def of(rows, *_):  # These sets have their rows in place of shards.
        return np.array([hash_of(row) for row in rows])

    with mock.patch.object(near_copies, "_load", of):
        yield


def joined(main, *also, **options):
    return TrainingSets(main, PhotoGraph.of_dataset(main), also, **options)


def trained_on(dataset):
    return Seen().plus(dataset, Split(np.full(len(dataset.rows), "train", object)))


def tied(sets):
    """For each photo, by set and row, all that a chain of pictures and ids leads to. Written apart from the product."""
    photos = [(dataset, index, row) for dataset in sets for index, row in enumerate(dataset.rows)]
    marks = {
        (dataset.name, index): {row.path.split("/")[0]} | ({float(row.subject)} if row.subject else set())
        for dataset, index, row in photos
    }
    linked = {key: {key} for key in marks}
    for one, other in itertools.combinations(marks, 2):
        if marks[one] & marks[other] and linked[one] is not linked[other]:
            merged = linked[one] | linked[other]
            linked.update(dict.fromkeys(merged, merged))
    return linked


def random_set(name, chance, people, count):
    """A person has three pictures. A set may not name people, may spell ids its own way, or go by a second id."""
    named, spelling, alias = chance.random() < 0.7, chance.choice(["{}", "{:03d}", "{}.0"]), 100 * chance.integers(2)
    chosen = {(chance.choice(people), chance.integers(3), chance.integers(3)) for _ in range(count)}
    return data_set(
        name,
        [photo(f"p{who}-{which}", spelling.format(who + alias) * named, saved) for who, which, saved in sorted(chosen)],
    )


NO_PART = (training_sets.HELD_OUT, "copy", "person is tested", "seen by the source model")


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(["holdout", "kfold", "all"]))
def test_nobody_who_validates_or_is_tested_trains_by_any_route(seed, name):
    chance = np.random.default_rng(seed)
    main = random_set("main", chance, range(30), 70)
    also = [random_set(f"also{number}", chance, range(45), 30) for number in range(2)]
    # The teacher and the ancestor trained on parts of sets that this run knows, so that every tie can be seen.
    sources = [
        data_set(f"source{n}", whole.rows[::9])
        for n, whole in enumerate([main, *also][pick] for pick in chance.integers(3, size=2))
    ]
    sets, protocol = joined(main, *also), Protocol(name, main.rows, PhotoGraph.of_dataset(main), False)
    seen = Seen.from_json((trained_on(sources[0]) | trained_on(sources[1])).to_json())
    split = sets.extended(protocol.split(len(protocol) - 1, sets.known_to(seen)))
    parts = {(dataset.name, index): part for dataset, own in sets.each(split) for index, part in enumerate(own.parts)}

    linked = tied([main, *also, *sources])
    for key, part in parts.items():
        if part in ("val", "test"):
            assert key[0] == "main"
            assert not [other for other in linked[key] if other[0].startswith("source")]
            assert not [other for other in linked[key] if parts[other] not in (part, *NO_PART)]
    # Nothing is lost for no reason: each picture of someone whom the main set lacks trains, once.
    pictures = {
        (dataset.name, index): row.path.split("/")[0] for dataset in sets for index, row in enumerate(dataset.rows)
    }
    training = [pictures[key] for key, part in parts.items() if part == "train"]
    assert len(training) == len(set(training))
    assert {pictures[key] for key in parts if all(other[0] != "main" for other in linked[key])} <= set(training)
    assert sum(sum(counts.values()) for counts in sets.counts(split).values()) == sum(len(one.rows) for one in also)

    # The next generation knows each of those people by any one photo or id of theirs, even one that was left out.
    remembered = sets.added_to(Seen(), split)
    for dataset in sets:
        trains = [
            any(parts.get(other) == "train" for other in linked[dataset.name, at]) for at in range(len(dataset.rows))
        ]
        assert remembered.trained.shown_in(dataset).tolist() == trains


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(["holdout", "kfold"]))
def test_no_label_of_the_same_person_or_of_a_test_person_steers_the_audit(seed, name):
    chance = np.random.default_rng(seed)
    rows = random_set("main", chance, range(60), 150).rows
    main = Dataset("main", Description("csv", name, public=False), rows, rows, "main")
    checked, tested, fitted = label_audit.choose_rows(main, graph := PhotoGraph.of_dataset(main))
    assert checked.tolist() == list(range(len(rows)))
    assert tested.any()
    features, ages, linked = chance.normal(size=(len(rows), 4)), chance.uniform(10, 60, (len(rows), 1)), tied([main])

    def estimates(changed):
        labels = (ages + 7 * np.isin(checked, changed)[:, None]).repeat(2, 1)
        return suspicion.out_of_fold(features, labels, graph.person, fitted).age

    before = estimates([])
    for row in chance.choice(np.flatnonzero(fitted), 3):
        after = estimates(own := [index for _, index in linked["main", row]])
        assert (after == before)[own].all()
        assert (after != before).any()
    if name == "holdout":
        test = Protocol(name, rows, graph, False).split(0)["test"]
        assert (estimates([index for row in test for _, index in linked["main", row]]) == before).all()


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.sampled_from(["holdout", "kfold"]), st.sampled_from(["seed", "epochs", "views"]))
def test_no_trial_of_a_sweep_uses_anyone_who_is_tested(tmp_path_factory, seed, name, field):
    chance, plans = np.random.default_rng(seed), []
    sets = {own: random_set(own, chance, range(30), count) for own, count in (("main", 70), ("a", 30), ("b", 30))}

    def untrained(own, *_):
        plans.append(own)
        raise one_run.InUse

    with (
        mock.patch.object(plan, "open_dataset", lambda own, _: sets[own]),
        mock.patch.object(one_run, "train", untrained),
        pytest.raises(UserError, match="No trial has finished"),
    ):
        config = f"siglip:dataset=main,size=nano,res=32,batch=16,protocol={name}"
        train(config, workdir=tmp_path_factory.mktemp("sweep"), sweep={"also": ["", "a+b"], field: [1, 2]})

    assert len(plans) == 4
    # The test photos of a run without a sweep, which is how the chosen settings are scored in the end.
    tested = Protocol(name, sets["main"].rows, PhotoGraph.of_dataset(sets["main"]), False).split(0)["test"]
    for own in plans:
        linked, pieces = tied(list(own.sets)), own.sets.each(own.split(0))
        used = {(dataset.name, row) for dataset, split in pieces for row in (*split["train"], *split["val"])}
        assert used
        assert not [row for row in tested if linked["main", row] & used]
        assert not own.config.runtime.score_test


MAIN = [photo("a", "1"), photo("b", "2"), photo("c", "3")]
SPLIT = Split(np.array(["train", "val", "test"], object))


def further_parts(rows, kinds=("csv", "csv"), **options):
    sets = joined(data_set("main", MAIN, kinds[0]), data_set("more", rows, kinds[1]), **options)
    return sets.extended(SPLIT).parts[3:].tolist()


def test_why_a_further_photo_is_left_out():
    reasons = {
        "train": [photo("d", "1"), photo("e", "4", age=10.0, age_to=25.0), photo("f", "5")],
        training_sets.HELD_OUT: [photo("g", "02"), photo("c", "6", saved=1), photo("h", "6")],
        "copy": [photo("a", "7", saved=1), photo("f", "5", saved=1), photo("i", "8"), photo("i", "8", 1, age=31.0)],
        "no face": [photo("j", "9", face_found=False)],
        training_sets.OWN_TEST: [photo("k", "10", part="test"), photo("l", "10", part="train")],
        training_sets.OUT_OF_RANGE: [photo("m", "11", age=15.0), photo("n", "12", age=78.0, age_to=122.0)],
    }
    parts = further_parts([row for rows in reasons.values() for row in rows], scale=AgeScale(16, 77))
    assert parts == [reason for reason, rows in reasons.items() for _ in rows]


def test_a_labelled_copy_is_kept_before_an_unlabelled_one():
    sets = data_set("main", MAIN), data_set("bare", [photo("d", age=None)]), data_set("aged", [photo("d", saved=1)])
    assert joined(*sets, distilled=True).extended(SPLIT).parts[3:].tolist() == ["copy", "train"]


def test_a_label_must_lie_in_one_of_the_models_groups():
    rows = [photo("d", age=1.0), photo("e", age=3.0), photo("f", age=4.0, age_to=6.0), photo("g", age=2.0, age_to=4.0)]
    parts = further_parts(rows, scale=AgeScale.of_groups(("0-2", "4-6")))
    assert parts == ["train", training_sets.OUT_OF_RANGE] * 2


@pytest.mark.parametrize(
    ("kinds", "options", "shares_a_photo", "one_person"),
    [
        (("fgnet", "fgnet"), {}, False, True),
        (("fgnet", "csv"), {}, False, True),
        (("fgnet", "morph2"), {}, False, False),
        (("fgnet", "morph2"), {}, True, True),
        (("csv", "csv"), {"unrelated_ids": True}, True, False),
    ],
)
def test_when_equal_ids_are_one_person(kinds, options, shares_a_photo, one_person):
    parts = further_parts([photo("d", "3"), photo("a" if shares_a_photo else "e", "1", saved=1)], kinds, **options)
    assert parts[0] == (training_sets.HELD_OUT if one_person else "train")


def test_a_name_is_one_person_in_every_set():
    main = data_set("main", [photo("a", "1"), photo("b", "2"), photo("c", "Subject C")], "cacd")
    other = data_set("other", [photo("d", "subject c"), photo("e", "2")], "agedb")
    assert joined(main, other).extended(SPLIT).parts[3:].tolist() == [training_sets.HELD_OUT, "train"]
    assert joined(main).known_to(trained_on(other)).trained.tolist() == [False, False, True]


def test_numbers_that_a_further_set_ties_to_a_teachers_count_in_the_main_set():
    source = data_set("source", [photo("x", "9"), photo("y", "3")], "fgnet")
    main, more = data_set("main", MAIN), data_set("more", [photo("x", "9", saved=1)])
    assert not joined(main).known_to(trained_on(source)).trained.any()
    assert joined(main, more).known_to(trained_on(source)).trained.tolist() == [False, False, True]


def test_the_id_on_a_dropped_copy_is_remembered():
    original, copy = photo("a", "1"), photo("a", "7", saved=1)
    for sets, parts in (
        (joined(data_set("main", [original]), data_set("more", [copy])), ["train"]),
        (joined(data_set("main", [original, copy])), ["train", "copy"]),
    ):
        seen = sets.added_to(Seen(), sets.extended(Split(np.array(parts, object))))
        assert joined(data_set("later", [photo("b", "7")])).known_to(seen).trained.all()


@pytest.mark.parametrize(
    ("pictures", "parts"),
    [
        ("ac", ["person is tested", "val", "test", "train"]),
        ("bc", ["train", "person is tested", "test", "train"]),
        ("ab", [training_sets.HELD_OUT, "val", "test", "train"]),
    ],
)
def test_a_further_set_shows_that_two_ids_of_the_main_set_are_one_person(pictures, parts):
    more = data_set("more", [photo(picture, "9", saved=1) for picture in pictures])
    sets = joined(data_set("main", [*MAIN, photo("d", "4")]), more)
    assert sets.extended(Split(np.append(SPLIT.parts, "train"))).parts[:4].tolist() == parts


def test_a_further_set_that_leaves_nobody_to_train_on_is_named():
    with pytest.raises(UserError, match="also tie everyone in main"):
        further_parts([photo("a", "9", saved=1), photo("c", "9", saved=1)])


def test_a_split_that_lets_people_repeat_stays_so():
    sets = joined(data_set("main", [photo("a", "1"), photo("b", "1")]), data_set("more", [photo("c", "2")]))
    assert sets.extended(Split(np.array(["train", "test"], object))).parts.tolist() == ["train", "test", "train"]


def test_a_label_wins_over_an_unlabelled_main_set():
    sets = joined(data_set("bare", [photo("a", age=None)]), data_set("aged", [photo("a", saved=1)]), distilled=True)
    assert sets.extended(Split(np.array(["train"], object))).parts.tolist() == ["copy", "train"]


def test_cross_fitting_holds_a_persons_further_photos_out_too():
    sets = joined(data_set("main", MAIN), data_set("more", [photo("d", "1"), photo("e", "2")]))
    whole = sets.extended(Split(np.array(["train", "train", "test"], object)))
    assert sets.without(whole, np.array([0]))["train"].tolist() == [1, 4]


def test_a_set_that_cannot_be_used_is_refused():
    with pytest.raises(UserError, match=r"bare has no ages.*teacher="):
        joined(data_set("main", MAIN), data_set("bare", [photo("d", age=None)]))
    with pytest.raises(UserError, match=r"whole is not aligned.*--align=auto"):
        joined(data_set("main", MAIN), data_set("whole", [photo("d")], alignment=Alignment("none")))


def test_numbers_that_an_additional_set_ties_to_the_main_set_count_for_a_teacher():
    source = data_set("source", [photo("x", "3")], "fgnet")
    main, more = data_set("main", MAIN), data_set("more", [photo("a", "1", saved=1)], "fgnet")
    assert not joined(main).known_to(trained_on(source)).trained.any()
    assert joined(main, more).known_to(trained_on(source)).trained.tolist() == [False, False, True]


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(2, 6))
def test_folds_keep_each_person_whole_and_differ_by_one_person_at_most(people, count):
    pairs = set(zip(people, person_folds(np.array(people), count).tolist(), strict=True))
    assert len(pairs) == len(set(people))
    assert np.ptp(np.bincount([fold for _, fold in pairs], minlength=count)) <= 1
