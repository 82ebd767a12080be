"""Gradients across two nodes, which are network namespaces."""

import pytest

from tests.launch.test_clusters import move_to_node, nodes  # noqa: F401
from tests.optim.test_sharded_update import Adam
from tests.ranks import run_ranks
from tests.toys import assert_all_equal, fitted, loader

STEPS = 6


def sent_bytes():
    with open("/proc/thread-self/net/dev") as table:
        return next(int(row.split()[9]) for row in table if row.split()[0] == "wire:")


class Counts(Adam):
    def on_train_start(self):
        self.sent = -sent_bytes()

    def on_train_end(self):
        self.sent += sent_bytes()


def train(nodes, devices, strategy):  # noqa: F811
    def work():
        move_to_node(nodes, devices)
        model = Counts()
        return fitted(model, loader(12 * STEPS - 1, 6 // devices), strategy, devices=devices, num_nodes=2), model.sent

    results = run_ranks(work, 2 * devices)
    assert_all_equal([result[0] for result in results], fitted(Adam(), loader(12 * STEPS - 1, 12), "auto"), 1e-8)
    return results[0][1] / STEPS / sum(parameter.nbytes for parameter in Adam().parameters())


def test_a_node_sends_one_copy_of_the_gradients_however_many_ranks_it_has(nodes):  # noqa: F811
    copies = [train(nodes, devices, {}) for devices in (1, 2, 3)]
    assert copies == [pytest.approx(1, abs=0.1)] * 3
    assert train(nodes, 2, {"transport": "distributed"}) > 1.4


def test_the_sharded_update_across_nodes(nodes):  # noqa: F811
    assert train(nodes, 2, {"shard_optimizer": True}) > 1
