"""The one-card benchmark at toy size, since it leans on finetune.py and on `moe-ref plan`."""

import pytest


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
def test_it_trains_what_the_plan_counts():
    pytest.importorskip("peft")
    from benchmarks import one_card

    for case in one_card.run(small=True)["cases"].values():
        assert case["plan"]["gib"]["adapters"] * 2**30 == 16 * case["trained_parameters"]
        assert case["log"]["grad_norm"] > 0
