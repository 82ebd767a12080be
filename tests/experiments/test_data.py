import gzip
import struct

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.experiments.data import Digits, Idx, Text
from lightning_lockstep.experiments.models import Classifier, Transformer
from lightning_lockstep.experiments.models.language import LanguageModel

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEXT = "Café au lait, s'il vous plaît.\nNo sugar.\n" * 3


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


def write_idx(folder, name=lambda name: name, pack=bytes):
    random = np.random.default_rng(0)
    for split, count in (("train", 11), ("t10k", 5)):
        for kind, array in (
            ("images-idx3", random.integers(256, size=(count, 6, 7))),
            ("labels-idx1", np.arange(count) % 3),
        ):
            file = folder / name(f"{split}-{kind}-ubyte")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pack(idx_bytes(array)))
    return folder


def same_tensors(one, other):
    return all(map(torch.equal, one.train_set.tensors + one.test_set.tensors, other.train_set[:] + other.test_set[:]))


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        (lambda name: f"{name}.gz", gzip.compress),
        (lambda name: f"{name}.gz", bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: f"raw/{name}", gzip.compress),
        (lambda name: f"{name}/{name}", bytes),
    ],
)
def test_idx_files_read_alike_however_they_are_named_and_packed(tmp_path, name, pack):
    plain, other = Idx(write_idx(tmp_path / "plain")), Idx(write_idx(tmp_path / "other", name, pack))
    assert (plain.input_shape, plain.classes) == ((1, 6, 7), 3)
    assert plain.train_set.tensors[1].tolist() == [0, 1, 2] * 3 + [0, 1]
    assert same_tensors(plain, other)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (IMAGES, lambda content: content[:-1], "truncated: shape .11, 6, 7. takes 478 bytes, and it holds 477"),
        (IMAGES, lambda content: content[:9], "truncated"),
        (IMAGES, lambda content: b"", "truncated"),
        (IMAGES, lambda content: content + b"\n", "too long"),
        (IMAGES, lambda content: gzip.compress(content)[:-20], "truncated or damaged"),
        (IMAGES, lambda content: b"<html>404</html>", "not an IDX file"),
        (IMAGES, lambda content: idx_bytes(np.zeros(11)), "swapped"),
        (IMAGES, lambda content: idx_bytes(np.zeros((0, 6, 7))), "is empty"),
        (LABELS, lambda content: idx_bytes(np.zeros(10)), "11 images and .* 10 labels"),
    ],
)
def test_a_bad_idx_file_is_named(tmp_path, name, spoil, message):
    file = write_idx(tmp_path) / name
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(ConfigurationError, match=message) as caught:
        Idx(tmp_path)
    assert str(file) in str(caught.value)


def test_missing_idx_files_are_named(tmp_path):
    (write_idx(tmp_path) / LABELS).unlink()
    for path, message in ((None, "data.path=DIR"), (tmp_path / "no", "does not exist"), (tmp_path, f"has no {LABELS}")):
        with pytest.raises(ConfigurationError, match=message):
            Idx(path)


def text_data(tmp_path, content, **options):
    (tmp_path / "text").write_bytes(content)
    return Text(tmp_path / "text", **{"context": 7, **options})


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.replace("é", "e\u0301").encode(),
    ],
)
def test_text_reads_alike_however_it_was_saved(tmp_path, content):
    assert same_tensors(text_data(tmp_path, TEXT.encode()), text_data(tmp_path, content))


def test_text_in_another_encoding_is_refused_until_that_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"line 1.*data\.encoding"):
        text_data(tmp_path, TEXT.encode("cp1252"))
    named = text_data(tmp_path, TEXT.encode("cp1252"), encoding="cp1252")
    assert same_tensors(named, text_data(tmp_path, TEXT.encode()))


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "has 0 characters"), (b"short", "takes 15"), (b"a\0b\0" * 9, "zero bytes")]
)
def test_a_file_with_no_usable_text_is_refused(tmp_path, content, message):
    with pytest.raises(ConfigurationError, match=message):
        text_data(tmp_path, content)


def test_labels_are_the_next_tokens_and_rare_words_share_a_number(tmp_path):
    data = text_data(tmp_path, b"a a b c a b d a b", unit="word", context=4, max_vocabulary=3)
    assert data.vocabulary == 3
    assert [part.tolist() for part in data.train_set.tensors] == [[[1, 1, 2, 0]], [[1, 2, 0, 1]]]
    assert [part.tolist() for part in data.test_set.tensors] == [[[1, 2, 0, 1]], [[2, 0, 1, 2]]]


def test_lines_are_padded_by_batch_and_long_ones_lose_no_token(tmp_path):
    data = text_data(tmp_path, b"aaaaab\r\n\r\n  \t \r\nb\r\nabc\r\ncb", lines=True, context=3)
    assert (data.train_set.lengths, data.test_set.lengths) == ([3, 2, 2], [1])
    inputs, labels = data.collate([data.train_set[index] for index in range(3)])
    assert inputs.tolist() == [[1, 1, 1], [1, 1, 0], [1, 2, 0]]
    assert labels.tolist() == [[1, 1, 1], [1, 2, -100], [2, 3, -100]]
    with pytest.raises(ConfigurationError, match=r"has 1 in all.*data\.lines=false"):
        text_data(tmp_path, b"one long line", lines=True)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize(
    "make_model", [lambda size: Classifier(Transformer(size, width=8, layers=1)), lambda size: LanguageModel(size, 8)]
)
def test_the_built_in_text_has_unequal_lines_whose_padding_adds_no_loss(make_model):
    data = Text()
    lengths = data.train_set.lengths
    assert (min(lengths), max(lengths)) == (1, 64)
    model = make_model(data.vocabulary).double()
    model.configure_model()
    samples = [data.train_set[lengths.index(length)] for length in (3, 11)]
    short, long = (model.training_step(data.collate([sample]), 0).item() for sample in samples)
    assert model.training_step(data.collate(samples), 0).item() == pytest.approx((3 * short + 11 * long) / 14)


def test_the_order_is_the_one_that_lightning_ddp_deals_out():
    data = Digits(seed=5)
    ours, theirs = data.train_dataloader().sampler, DistributedSampler(data.train_set, 2, rank=1, seed=5)
    first_epoch = list(ours)
    ours.set_epoch(3)
    theirs.set_epoch(3)
    assert list(ours)[1::2] == list(theirs)
    assert list(ours) != first_epoch
