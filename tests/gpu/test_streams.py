"""CUDA graphs, and gradients that arrive on other streams than backward's."""

import torch
from torch.autograd.graph import get_gradient_edge

from tests.gpu.models import Logged, state_of
from tests.toys import assert_all_equal, loader, plain


def assert_as_one_process(hardware, model_class):
    def work():
        hardware.trainer().fit(model := model_class(), loader(6 * hardware.size))
        return state_of(model)

    assert_all_equal(hardware.run(work), plain(Logged(), torch.arange(6 * hardware.size).split(2 * hardware.size)))


def test_a_layer_is_captured_in_a_graph_once_training_has_begun(hardware):
    class Graphed(Logged):
        def on_train_start(self):
            sample = torch.zeros(2, 3, dtype=torch.float64, device=self.device)
            self.body = hardware.module.make_graphed_callables(self.body, (sample,))

    assert_as_one_process(hardware, Graphed)


def test_a_bucket_waits_for_a_gradient_on_a_stream_that_is_behind(hardware):
    class TwoStreams(Logged):
        def on_train_start(self):
            self.side = hardware.module.Stream()
            with hardware.module.stream(self.side):
                self.node = get_gradient_edge(self.head.weight).node

        def on_before_backward(self, loss):
            with hardware.module.stream(self.side):
                hardware.keep_busy(0.2)

    assert_as_one_process(hardware, TwoStreams)
