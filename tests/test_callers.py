from lightning_lockstep.callers import names_in


def test_names_within_comprehensions_and_lambdas_are_found():
    def hook(self, outputs):
        return {name: self.all_gather(value) for name, value in outputs.items()}, lambda: self.broadcast(1)

    assert set(names_in(hook.__code__)) == {"items", "all_gather", "broadcast"}
