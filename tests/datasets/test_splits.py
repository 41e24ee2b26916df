from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modalign.datasets import Item, Pairs, as_media, load_pairs
from modalign.datasets.splits import carved_as_in_version_1, complete_splits, folds
from modalign.errors import ModalignError


def dot(number):
    """A picture whose bytes depend on no library's version."""
    return b"P6 1 1 255 " + bytes([number, 0, 0])


def dots(held_out=None):
    return [(dot(n), f"caption {n}", held_out and (held_out if n < 5 else "train")) for n in range(47)]


def grouped(sizes):
    labels = [str(group) for group, size in enumerate(sizes) for _ in range(size)]
    items = [Item({"image": as_media(b"%d" % n)}, ("x",), groups=(label,)) for n, label in enumerate(labels)]
    items, carved = complete_splits(items, [])
    return Pairs(items, carved=carved)


def assert_groups_are_whole(pairs):
    assert len({(item.groups, item.split) for item in pairs.items}) == len({i.groups for i in pairs.items})
    assert all(pairs.split(name) for name in ("train", "val", "test"))


# The fingerprints in this file are those of release 0.1.0.


@pytest.mark.parametrize(("held_out", "start"), [(None, "dbc031f4256579cd"), ("test", "c14f9372500da55d")])
def test_plain_data_is_carved_as_in_version_1(held_out, start):
    pairs = load_pairs(dots(held_out))
    assert pairs.fingerprint.startswith(start) and pairs.names_splits == bool(held_out)
    assert carved_as_in_version_1(pairs).fingerprint == pairs.fingerprint


def test_items_that_share_media_are_carved_as_in_version_1():
    rows = [{"image": dot(n), "sensor": [n % 17], "caption": "x"} for n in range(47)]
    assert load_pairs(rows, media_columns={"sensor": "sensor"}).fingerprint.startswith("6ef4bbfe9c2120f7")


def test_with_train_and_val_alone_val_is_the_test_split():
    pairs = load_pairs(dots("val"))
    assert [item.captions[0] for item in pairs.split("test")] == [f"caption {n}" for n in range(5)]
    assert pairs.carved == ("val",) and len(pairs.split("val")) == 4

    before = carved_as_in_version_1(pairs)
    assert before.fingerprint.startswith("ca908e0dcf72a1f4") and before.carved == ("test",)


@given(st.lists(st.integers(1, 30), min_size=3, max_size=20))
def test_groups_of_any_sizes_stay_whole_and_leave_no_split_empty(sizes):
    assert_groups_are_whole(grouped(sizes))


def test_a_large_group_does_not_swamp_a_carved_split():
    pairs = grouped([40, 40, *[1] * 20])
    assert [len(pairs.split(name)) for name in ("train", "val", "test")] == [80, 10, 10]


@given(st.lists(st.integers(1, 9), min_size=5, max_size=20), st.integers(3, 5))
def test_each_item_is_tested_in_one_fold(sizes, count):
    pairs = grouped(sizes)
    parts = folds(pairs, count)
    tested = Counter(item.content_key for part in parts for item in part.split("test"))
    assert len(parts) == count and tested == Counter(item.content_key for item in pairs.items)
    for part in parts:
        assert_groups_are_whole(part)


def test_folds_are_even_and_ignore_the_order_of_rows():
    def tested(rows):
        return [{item.captions for item in part.split("test")} for part in folds(load_pairs(rows))]

    assert tested(dots()) == tested(dots()[::-1])
    assert sorted(map(len, tested(dots()))) == [9, 9, 9, 10, 10]


def test_folds_need_a_carved_test_split_and_enough_groups():
    with pytest.raises(ModalignError, match="test split of its own"):
        folds(load_pairs(dots("test")))
    with pytest.raises(ModalignError, match="4 independent groups"):
        folds(grouped([3] * 4))
