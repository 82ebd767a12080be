"""Losses that are no means over samples, in a fit. `tests.losses` has many more forms, without a Trainer."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_lockstep import LockstepStrategy, gather
from lightning_lockstep.errors import ConfigurationError
from tests.adapters.test_budget import costs, samples
from tests.adapters.test_gather import SquaresInNumPy
from tests.entropies import ALONE, COMPOUND, LOSSES, Classifier, Manual, history
from tests.ranks import run_ranks
from tests.toys import assert_all_equal, fitted, loader, notices, plain, trainer, transports_in_turn

NETWORK = {"transport": "distributed"}


class LogsOnlyItsLoss(Classifier):
    def training_step(self, ids, index):
        self.log("loss", loss := self.loss(ids), on_step=True, on_epoch=True)
        return loss


def on_ranks(models, size=3, strategy=None, **options):
    """Each model's history on each rank, and rank 0's notices. With 13 samples the last batch has stand-ins."""

    def work():
        found = {}
        for name, make in models.items():
            with notices() as told:
                found[name] = history(make(), partial(trainer, strategy), **options), told
        return found

    by_rank = run_ranks(work, size)
    return {name: ([found[name][0] for found in by_rank], by_rank[0][name][1]) for name in models}


def assert_as_one_process(models, size=3, strategy=None, tolerance=1e-10, **options):
    """Returns the notices of the models that got any."""
    found = on_ranks(models, size, strategy, **options)
    for name, (by_rank, _) in found.items():
        expected = history(models[name](), partial(trainer, "auto"), size, **options)
        for got in by_rank:
            torch.testing.assert_close(
                got, expected, rtol=0, atol=tolerance, equal_nan=True, msg=f"{name}: {{}}".format
            )
    told = {
        name: [text for text in texts if "No rank had a gradient" not in text] for name, (_, texts) in found.items()
    }
    return {name: texts for name, texts in told.items() if texts}


def classifiers(kinds, model=Classifier):
    pairs = kinds.items() if isinstance(kinds, dict) else zip(kinds, kinds, strict=True)
    return {name: partial(model, kind) for name, kind in pairs}


@pytest.mark.parametrize(("size", "transport"), transports_in_turn([3, 2]))
def test_weights_gradients_and_logged_losses_are_one_process_s(size, transport):
    assert assert_as_one_process(classifiers(LOSSES), size, {"transport": transport}) == {}


def test_with_accumulation_each_batch_is_a_mean_of_its_own():
    models = classifiers(["tokens", "pixels", "three divisors", "learned factors"])
    assert assert_as_one_process(models, accumulate_grad_batches=2) == {}


def test_in_manual_optimization_where_the_loss_is_logged_after_backward():
    models = classifiers(["ordinary", "smoothing", "the same with smoothing", "with a mean", "three divisors"], Manual)
    assert assert_as_one_process(models, 2, NETWORK, count=19) == {}


def test_a_closure_returns_one_process_s_loss_so_a_line_search_takes_its_path():
    class Searching(Manual):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.5, max_iter=3, line_search_fn="strong_wolfe")

        def training_step(self, ids, index):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(ids))
                return loss

            self.optimizers().step(closure=closure)

    kinds = "tokens", "a rank without labels", "with a mean"
    by_rank = run_ranks(lambda: torch.stack([fitted(Searching(kind), loader(13)) for kind in kinds]), 3)
    assert_all_equal(by_rank, torch.stack([fitted(Searching(kind), loader(13, 6), "auto") for kind in kinds]), 1e-8)


def test_with_a_grad_scaler():
    class Scaled(Classifier):
        def setup(self, stage):
            self.trainer.strategy.precision_plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))

    assert assert_as_one_process(classifiers(["pixels", "learned factors"], Scaled), 2) == {}


def test_a_batch_with_no_labels_at_all_has_a_nan_loss_and_no_gradient_as_in_one_process():
    def loss(model, ids):
        return F.cross_entropy(model.scores(ids)[:, 0], (ids % 3).where(ids // 4 != 1, -100))

    assert assert_as_one_process(classifiers({"alone": loss}), 2) == {}


def test_a_hook_on_a_parameter_sees_gradients_that_average_to_one_process_s():
    def seen_by_hook(strategy, batch_size):
        model, seen = Classifier("tokens"), []
        model.body.bias.register_hook(lambda gradient: seen.append(gradient.clone()))
        fitted(model, loader(12, batch_size), strategy)
        return torch.stack(seen)

    by_rank = run_ranks(lambda: seen_by_hook(None, 2))
    torch.testing.assert_close(sum(by_rank) / 2, seen_by_hook("auto", 4), rtol=0, atol=1e-12)


def test_the_loss_may_be_logged_without_its_graph_and_term_by_term():
    class Logging(Classifier):
        def training_step(self, ids, index):
            tokens, squares = self.by_token(ids), self.squares(ids)
            loss = tokens + squares
            self.log_dict({"loss": loss.detach(), "tokens": tokens, "squares": squares}, on_step=True, on_epoch=True)
            self.log("number", loss.item(), on_epoch=True)
            return loss

    # Lightning makes float32 of a Python number.
    assert assert_as_one_process({"logging": partial(Logging, None)}, tolerance=1e-6) == {}


def test_a_rank_without_labels_does_not_hide_the_rest_of_its_loss():
    kinds = {"gappy": lambda model, ids: model.by_token(ids, gappy=True) + model.squares(ids)}
    assert assert_as_one_process(classifiers(kinds)) == {}


def test_a_term_that_some_ranks_lack_counts_as_having_no_labels_there():
    def guarded(model, ids, base):
        has_labels = (model.labels(ids, gappy=True) >= 0).any()
        return base(model, ids) + 0.3 * model.by_token(ids, gappy=True) if has_labels else base(model, ids)

    kinds = {"mean": partial(guarded, base=Classifier.squares), "entropy": partial(guarded, base=Classifier.by_sample)}
    told = assert_as_one_process(classifiers(kinds), strategy=NETWORK)
    assert [["only some ranks" in text for text in texts] for texts in told.values()] == [[True]] * 2


def test_a_loss_may_change_at_any_step():
    def later(model, ids, step):
        return model.by_token(ids) + model.squares(ids) if model.global_step >= step else model.by_token(ids)

    def first_ignored_late(model, ids):
        return F.cross_entropy(model.scores(ids)[:, 0], (ids % 3).where(ids != 7, -100)) + model.squares(ids)

    kinds = {"epoch": partial(later, step=3), "step": partial(later, step=1), "label": first_ignored_late}
    assert assert_as_one_process(classifiers(kinds), strategy=NETWORK) == {}


def test_what_was_exact_by_samples_is_not_weighted_again():
    def by_hand(model, ids):
        """The usual remedy under ddp."""
        total = (own := (model.labels(ids) >= 0).sum()).clone()
        if model.trainer.world_size > 1:
            dist.all_reduce(total)
        return model.by_token(ids) * (own * model.trainer.world_size) / total

    def in_python(model, ids):
        total = model.trainer.strategy.reduce((own := (model.labels(ids) >= 0).sum()).clone(), reduce_op="sum")
        return model.by_token(ids) * (own.item() * model.trainer.world_size / total.item())

    def summed_count(model, ids):
        total = (model.labels(ids) >= 0).sum().double()
        if model.trainer.world_size > 1:
            dist.all_reduce(total)
        return model.by_token(ids, reduction="sum") / (total / model.trainer.world_size).clamp(min=1).item()

    def averaged_count(model, ids):
        count = (model.labels(ids) >= 0).sum().double()
        if model.trainer.world_size > 1:
            dist.all_reduce(count.div_(dist.get_world_size()))
        return model.by_token(ids, reduction="sum") / count

    def shown(model, ids):
        loss = model.by_token(ids)
        model.trainer.strategy.reduce(loss.detach())
        return loss

    def scaled_sum(model, ids):
        return model.errors(ids).sum() * model.trainer.world_size / 10

    def rows(model, ids):
        return torch.stack(list(map(F.cross_entropy, model.scores(ids), model.labels(ids)))).mean()

    def forwards(model, ids):
        pairs = [(model.scores(each)[0, :3], model.labels(each)[0, :3]) for each in ids.split(1)]
        return sum(F.cross_entropy(*pair) for pair in pairs) / len(ids)

    kinds = {
        "by hand": by_hand,
        "in Python": in_python,
        "a summed count": summed_count,
        "an averaged count": averaged_count,
        "shown": shown,
        "a sum": scaled_sum,
        "a loop over rows": rows,
        "a forward a sample": forwards,
    }
    assert assert_as_one_process(classifiers(kinds), count=12) == {}


def test_added_terms_are_not_taken_for_one_a_sample_where_a_rank_has_as_many_samples():
    def masked_words(model, ids):
        is_kept = (labels := model.labels(ids)) >= 0
        return F.cross_entropy(model.scores(ids)[is_kept], labels[is_kept]) + model.by_sample(ids)

    def contrastive(model, ids):
        rows = gather(model.hidden(ids))
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows))) + model.by_sample(ids, weight=model.by_class)

    assert assert_as_one_process(classifiers({"words": masked_words, "contrastive": contrastive}), count=11) == {}


def test_a_loss_over_gathered_rows_stays_exact():
    def contrastive(model, ids):
        rows = model.all_gather(model.hidden(ids), sync_grads=True).view(-1, 4)
        scores, labels = rows @ rows.flip(1).T, torch.arange(len(rows))
        return (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2 + model.by_token(ids)

    def summed(model, ids):
        return model.all_gather(model.errors(ids), sync_grads=True).sum() / 50

    def unscaled(model, ids):
        return model.all_gather(model.errors(ids) / 50, sync_grads=True).flatten().sum()

    kinds = {"contrastive": contrastive, "summed": summed, "unscaled": unscaled}
    assert assert_as_one_process(classifiers(kinds), count=12) == {}


def test_rows_from_all_gather_count_once_after_code_that_cannot_be_followed():
    def summed(model, ids):
        return SquaresInNumPy.apply(model.all_gather(model.errors(ids), sync_grads=True).flatten()).sum() / 50

    assert list(assert_as_one_process(classifiers({"summed": summed}), count=12)) == ["summed"]


def test_a_checkpointed_loss_is_exact_and_runs_no_more_often():
    class Checkpointed(Classifier):
        calls = 0

        def counted(self, ids):
            self.calls += 1
            return self.by_token(ids)

    def work():
        model = Checkpointed(lambda m, ids: checkpoint(m.counted, ids, use_reentrant=False))
        return fitted(model, loader(8)), model.calls

    by_rank, calls = zip(*run_ranks(work), strict=True)
    assert_all_equal(by_rank, plain(Classifier("tokens"), loader(8, 4)))
    assert calls == (4, 4)


def test_a_compiled_module_that_logs_its_loss():
    def work():
        model = Classifier(lambda m, ids: masked(m, ids) + m.by_token(ids))
        with notices() as told:
            return history(torch.compile(model, backend="aot_eager"), trainer, count=12), told

    expected = history(
        Classifier(lambda m, ids: masked(m, ids) + m.by_token(ids)), partial(trainer, "auto"), 2, count=12
    )
    for found, told in run_ranks(work):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
        assert not any("term" in text for text in told)


def test_under_autocast():
    class Single(Classifier):
        def setup(self, stage):
            self.float()

    kinds = {"masked": lambda m, ids: (m.tokens(m.hidden(ids)).square().sum(1) * (ids % 3)).sum() / (ids % 3).sum()}
    found = assert_as_one_process(classifiers(kinds, Single), 2, tolerance=0.03, count=12, precision="bf16-mixed")
    assert found == {}


def test_a_language_model_on_padded_batches():
    transformers = pytest.importorskip("transformers")

    class Language(Classifier):
        def build(self):
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=3, **sizes))

        def loss(self, ids):
            labels = self.labels(ids)
            embedded = self.model.get_input_embeddings()(labels.clamp(min=0)) + self.hidden(ids).repeat(1, 2)[:, None]
            return self.model(inputs_embeds=embedded, attention_mask=labels >= 0, labels=labels).loss

    # Its loss is in float32 whatever the model's dtype.
    assert assert_as_one_process({"llama": partial(Language, None)}, 2, tolerance=1e-5, count=11) == {}


def test_every_kind_of_loss_costs_the_same_collectives():
    kinds = {**ALONE, "plain terms": lambda m, ids: m.by_sample(ids) + m.squares(ids), "mixed": COMPOUND["with a mean"]}
    kinds = {name: kinds[name] for name in ("ordinary", "class weights", "smoothing", "plain terms", "mixed")}

    def cost(base, kind):
        return costs(type("Kind", (base,), {"__init__": lambda self: base.__init__(self, kind)}), loader(samples()))

    def work():
        automatic = {name: cost(Classifier, kind) for name, kind in kinds.items()}
        return automatic, cost(Manual, "ordinary"), cost(Manual, "tokens")

    assert run_ranks(work) == [({name: {3} for name in kinds}, {5}, {5})] * 2


def masked(model, ids):
    return (model.errors(ids) * (ids % 3)).sum() / (ids % 3).sum()


def test_loss_weight_stands_for_the_weight_key():
    strategy = {"loss_weight": lambda ids: (ids % 3).sum()}
    assert assert_as_one_process(classifiers({"masked": masked}, LogsOnlyItsLoss), strategy=strategy, count=14) == {}
    strategy = {"loss_weight": lambda ids: (Classifier.labels(None, ids, gappy=True) >= 0).sum()}
    assert assert_as_one_process(classifiers(["a rank without labels"]), strategy=strategy) == {}


def test_the_weight_key_wins_over_loss_weight_and_over_the_graph():
    class BySamples(Classifier):
        def training_step(self, ids, index):
            return {"loss": self.by_token(ids), "weight": len(ids)}

    by_rank = run_ranks(lambda: fitted(BySamples(None), loader(8), {"loss_weight": lambda ids: ids.sum()}))
    assert_all_equal(by_rank, plain(Classifier(lambda m, ids: sum(map(m.by_token, ids.chunk(2))) / 2), loader(8, 4)))


def test_a_loss_weight_that_cannot_work_is_refused():
    class Fetching(Classifier):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with pytest.raises(ConfigurationError, match="loss_weight=3 is not valid: use a function"):
        LockstepStrategy(loss_weight=3)

    def refusal(model, loss_weight, message):
        with pytest.raises(ConfigurationError, match=message):
            fitted(model("tokens"), loader(), {"loss_weight": loss_weight})

    run_ranks(lambda: refusal(Classifier, lambda ids: ids, r"loss_weight returned a tensor of shape \(2,\)"))
    run_ranks(lambda: refusal(Manual, len, "needs automatic optimization"), 1)
    run_ranks(lambda: refusal(Fetching, len, "takes `dataloader_iter`"), 1)


def test_a_backward_of_the_step_s_own_gets_a_notice_unless_the_loss_is_a_mean_over_samples():
    class OwnBackward(Manual):
        def manual_backward(self, loss):
            loss.backward()

    found = on_ranks(classifiers(["ordinary", "a sum", "a sum by the length"], OwnBackward), 2, count=12)
    told = {name: sum("manual_backward" in text for text in texts) for name, (_, texts) in found.items()}
    assert told == {"ordinary": 0, "a sum": 1, "a sum by the length": 0}


def test_each_of_several_loaders_has_its_own_count():
    class Two(Classifier):
        def training_step(self, batch, index):
            return self.errors(batch["short"]).sum() / len(batch["short"]) + masked(self, batch["long"])

    def fit(strategy, ranks):
        return fitted(Two(None), {"short": loader(11, 2 * ranks), "long": loader(16, 3 * ranks)}, strategy)

    assert_all_equal(run_ranks(partial(fit, None, 1)), fit("auto", 2))


def test_means_that_are_written_into_a_tensor_and_added_up_get_no_warning():
    def loss(model, ids):
        terms = torch.zeros(2, dtype=torch.float64)
        terms[0], terms[1] = model.by_sample(ids), model.squares(ids)
        return terms.sum()

    assert assert_as_one_process(classifiers({"slots": loss}), 2) == {}
