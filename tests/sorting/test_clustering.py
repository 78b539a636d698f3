import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosodrt.sorting import clustering
from cosodrt.sorting.clustering import STRAY, cluster, cluster_embeddings, members
from cosodrt.sorting.regions import Regions
from tests.sorting.synthetic import around, directions, regions_of


@pytest.fixture
def random():
    return np.random.default_rng(0)


def mix(random, sizes, strays):
    """Return shuffled objects of classes with these sizes, and of as many others as `strays`, with their labels."""
    groups = [around(random, directions(random, 1), size, 0.7) for size in sizes]
    labels = np.repeat([*range(len(sizes)), STRAY], [*sizes, strays])
    order = random.permutation(len(labels))
    return np.concatenate([*groups, directions(random, strays)])[order], labels[order]


@given(st.lists(st.integers(4, 30), min_size=1, max_size=6), st.integers(0, 8), st.integers(0, 1000))
def test_classes_are_found_in_any_order_and_strays_are_set_aside(sizes, strays, seed):
    random = np.random.default_rng(seed)
    objects, truth = mix(random, sizes, strays)
    assert members(cluster(regions_of(random, objects))) == members(truth)


@pytest.mark.parametrize("count", [1, 2, 3, 300])
def test_one_class_is_one_group(random, count):
    assert cluster(regions_of(random, mix(random, [count], 0)[0])).tolist() == [0] * count


@pytest.mark.parametrize("count", [2, 3, 300])
def test_unrelated_images_are_all_strays(random, count):
    assert cluster(regions_of(random, directions(random, count))).tolist() == [STRAY] * count


def test_a_likeness_that_makes_a_pair_on_its_own_is_chance_among_many(random):
    pair = around(random, directions(random, 1), 2, 0.6)
    assert members(cluster_embeddings(pair)) == [[0, 1]]
    assert members(cluster_embeddings(np.concatenate([pair, directions(random, 30)]))) == []


@pytest.mark.parametrize(("views", "expected"), [(5, [15]), (20, [20, 20, 20])])
def test_look_alikes_are_split_only_if_each_has_many_views(random, views, expected):
    objects = around(random, directions(random, 1), 3, 0.6)
    embeddings = np.concatenate([around(random, one, views, 0.85) for one in objects])
    assert list(map(len, members(cluster_embeddings(embeddings)))) == expected


def test_an_object_beside_a_larger_distractor_joins_its_class(random):
    objects = around(random, directions(random, 1), 14, 0.55)
    plain, cluttered = regions_of(random, objects[:10]), regions_of(random, objects[10:], directions(random, 4))
    regions = Regions.concatenate([plain, cluttered])
    assert STRAY in cluster_embeddings(regions.embed(regions.sizes))
    assert cluster(regions).tolist() == [0] * 14


def test_images_beyond_the_linked_sample_join_its_groups(random, monkeypatch):
    monkeypatch.setattr(clustering, "MOST_LINKED", 60)
    objects, truth = mix(random, [200, 100, 80], 40)
    assert members(cluster_embeddings(objects)) == members(truth)


def test_larger_groups_come_first():
    assert members(np.array([2, STRAY, 0, 1, 1, 0, 1, 2])) == [[3, 4, 6], [0, 7], [2, 5]]
