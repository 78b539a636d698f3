import numpy as np
import sort_mixes
from benchmarks import group

from cosodrt import sample
from tests.sorting.synthetic import around, directions, regions_of


def test_mixes_of_distinct_classes_score_one(monkeypatch, capsys):
    monkeypatch.setattr(sort_mixes, "MIXES", 3)
    random = np.random.default_rng(0)
    objects = np.concatenate([around(random, centre, 6, 0.7) for centre in directions(random, 12)])
    sort_mixes.report(regions_of(random, objects), np.repeat(list("abcdefghijkl"), 6), np.repeat("set", 72))
    printed = " ".join(capsys.readouterr().out.split())
    assert "All sets 1.000 1.000 100% 12 of 12 classes give one group on their own. 3 of 3 folders" in printed


def test_the_benchmark_sorts_as_many_images_as_it_is_asked_to(tiny, monkeypatch, capsys):
    monkeypatch.setattr("cosodrt.load", lambda *_, **__: tiny)
    monkeypatch.setattr(group, "peak_megabytes", lambda: 1)  # The suite's own peak says nothing about sorting.
    written = []
    monkeypatch.setattr(group.SortedFolder, "write", lambda _, groups, strays: written.extend(sum(groups, strays)))
    group.run("coeg-dino", sample.IMAGES, 22)
    assert len(set(written)) == 22
    assert "Encoding 22 images, estimated from 5" in capsys.readouterr().out
