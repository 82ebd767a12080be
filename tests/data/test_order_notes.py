from lightning_lockstep.data.order_notes import Noted, OrderNotes


def test_what_is_left_of_other_batches_takes_no_more_steps_than_a_whole_pass():
    notes = OrderNotes(Noted(count=1, parts=["[[2, 5]]"], are_batches=True), is_used=True, notices=None)
    notes.describe(is_torch_sampler=False, gives_indices=False, is_batched=True)
    assert list(notes.begin_after(iter([[0, 1, 3], [2, 4, 6], [5, 7]]), samples=2)) == [[0, 1, 3], [4, 6], [7]]
