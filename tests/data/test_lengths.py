"""Finding the samples' lengths."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from lightning_lockstep.data.lengths import LengthReader, LengthsError


class Rows(list):
    def __init__(self, lengths):
        super().__init__(range(3))
        self.lengths = lengths


@pytest.mark.parametrize("lengths", [[4, 0, 2], torch.tensor([4, 0, 2]), lambda: (4.0, 0.0, 2.0)])
def test_a_name_finds_an_attribute_or_a_method(lengths):
    assert LengthReader("lengths").read(Rows(lengths)).values.tolist() == [4, 0, 2]


@pytest.mark.parametrize(
    "balance_by", ["lengths", lambda rows: rows.lengths, lambda rows: [5, 6, 7], lambda rows: (i + 5 for i in rows)]
)
def test_subsets_and_concatenations_get_the_lengths_of_their_samples(balance_by):
    rows = Rows([5, 6, 7])
    dataset = Subset(ConcatDataset([Subset(rows, torch.tensor([2, 0])), rows]), [4, 0, 1, 3])
    assert LengthReader(balance_by).read(dataset).values.tolist() == [7, 7, 5, 6]


def test_a_data_set_is_read_once_unless_it_grows():
    rows, asked = Rows(None), []

    def lengths(dataset):
        asked.append(dataset.append)
        return dataset

    reader = LengthReader(lengths)
    held = [reader.read(dataset) for dataset in (Subset(rows, [0]), Subset(rows, [1, 2]), rows)]
    assert (len(asked), held[1].values.tolist()) == (1, [1, 2])
    rows.append(9)
    assert reader.read(rows).values.tolist() == [0, 1, 2, 9]


@pytest.mark.parametrize(
    ("balance_by", "lengths", "message"),
    [
        ("sizes", [], "Rows has no attribute or column 'sizes'"),
        (lambda rows: rows.sizes, [], "the function raised AttributeError"),
        ("lengths", None, "are None"),
        ("lengths", [1, 2], "has 3 samples and 2 lengths"),
        ("lengths", [1, -2, 3], "sample 1 of its Rows is -2"),
        ("lengths", [1, 2, None], "sample 2 of its Rows is missing"),
        ("lengths", [[1], [2, 3], [4]], "Name a column or an attribute of lengths"),
        ("lengths", [[1, 2]] * 3, "Name a column or an attribute of lengths"),
        ("lengths", ["one", "two", "three"], "not one number for each sample"),
    ],
)
def test_bad_lengths_are_named(balance_by, lengths, message):
    with pytest.raises(LengthsError, match=message):
        LengthReader(balance_by).read(Subset(Rows(lengths), [0]))
