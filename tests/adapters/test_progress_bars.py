import pytest
from lightning.pytorch.callbacks import TQDMProgressBar

from tests.ranks import run_ranks
from tests.toys import Toy, loader, trainer


def test_a_failed_fit_closes_its_bar_so_that_nothing_is_drawn_below_the_cause():
    class Faulty(Toy):
        def on_train_start(self):
            assert not self.trainer.progress_bar_callback.train_progress_bar.disable
            raise ZeroDivisionError

    def work():
        with pytest.raises(ZeroDivisionError):
            trainer(callbacks=[bar := TQDMProgressBar()], enable_progress_bar=True).fit(Faulty(), loader(4))
        return bar.train_progress_bar.disable

    assert run_ranks(work, 1) == [True]
