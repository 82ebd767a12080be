"""Sequences are never cut along time."""

import pytest
import torch
from torch import nn

from lightning_lockstep import LockstepWarning
from tests.data_parallel.helpers import Calls, assert_as_one_device, splitter_for, splitting

pytestmark = pytest.mark.filterwarnings("error::lightning_lockstep.LockstepWarning", "ignore:enable_nested_tensor")


class Wrapper(nn.Module):
    def __init__(self, transpose):
        super().__init__()
        self.lstm, self.transpose = nn.LSTM(3, 3, num_layers=2), transpose

    def forward(self, x):
        states, last = self.lstm(x.transpose(0, 1).contiguous() if self.transpose else x)
        return states.transpose(0, 1) if self.transpose else states, last


@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent_layers(batch_first):
    x, state = torch.randn(6, 6, 3), torch.randn(2, 6, 4)
    assert_as_one_device(nn.LSTM(3, 4, 2, batch_first=batch_first), x, (state, state + 1))
    assert_as_one_device(nn.GRU(3, 4, 2, batch_first=batch_first), x, hx=state)


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_layers(batch_first):
    x, causal = torch.randn(6, 6, 4), torch.ones(6, 6, dtype=torch.bool).triu(1)
    padding = torch.arange(6) > torch.arange(6)[:, None].flip(0)
    attention = nn.MultiheadAttention(4, 2, batch_first=batch_first)
    assert_as_one_device(attention, x, x, x, key_padding_mask=padding, attn_mask=causal)
    assert_as_one_device(attention, x, x, x, attn_mask=torch.randn(12, 6, 6))
    whole = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=batch_first).double()
    assert_as_one_device(whole, x.double(), x.double() + 1, tgt_mask=causal, src_key_padding_mask=padding)
    assert_as_one_device(whole.encoder, x.double(), causal, padding)


def test_a_subclass_keeps_its_layers_layout():
    class Passing(nn.GRU):
        def forward(self, *args):
            return super().forward(*args)

    assert_as_one_device(Passing(3, 3), torch.randn(6, 6, 3), torch.randn(1, 6, 3))


@pytest.mark.parametrize("shape", [(8, 4, 3), (7, 5, 3), (4, 4, 3)])
def test_a_time_major_layer_inside_a_call_is_split_by_itself_until_the_dimension_is_named(shape):
    model, x = Wrapper(transpose=False), torch.randn(shape)
    with pytest.warns(LockstepWarning, match="submodules are split instead.*batch_dim"):
        assert_as_one_device(model, x, devices=2)
    assert_as_one_device(model, x, devices=2, options={"batch_dim": 1})


def test_a_call_that_transposes_is_split_and_its_last_state_is_found():
    model, x = Wrapper(transpose=True), torch.randn(4, 2, 3)  # chunks, time steps and layers all number two
    expected, splitter = model(x), splitter_for(model)
    for _ in range(2):
        with splitter.step("a step", x):
            torch.testing.assert_close(model(x), expected)
    splitter.close()


def test_a_step_that_puts_time_first_for_a_module_of_its_own_gets_one_devices_result():
    model, batch = Calls(lambda _, x: x.cumsum(0)), torch.randn(4, 7, 3)
    with pytest.warns(LockstepWarning, match="cannot be split"), splitting(model, batch=batch):
        torch.testing.assert_close(model(batch.transpose(0, 1)), batch.transpose(0, 1).cumsum(0))


def test_one_sequence_and_packed_sequences_run_whole():
    model = nn.GRU(3, 3)
    for x in (torch.randn(6, 3), nn.utils.rnn.pack_sequence([torch.randn(4, 3), torch.randn(2, 3)])):
        expected = model(x)[1]
        with pytest.warns(LockstepWarning, match="one sequence|PackedSequence"), splitting(model):
            torch.testing.assert_close(model(x)[1], expected)
