"""What the interactive figures say, against the package. checks/ uses them in a browser."""

import json

import figures
import pytest
import recovery

from moe_ref.cli import main


@pytest.mark.finding
def test_the_load_collapses_and_recovers_as_the_caption_says():
    runs = recovery.train_all()
    busiest = {name: loads.amax(dim=1) / loads.float().mean(dim=1) for name, loads in runs.items()}
    end = {name: ratios[-20:].mean() for name, ratios in busiest.items()}
    jumps = {name: loads[-20:].diff(dim=0).abs().float().mean() for name, loads in runs.items()}

    assert busiest["none"][0] < end["none"]
    assert min(end["none"], end["aux loss/0.001"], end["selection bias/0.001"]) > 2
    assert end["aux loss/1"] < 1.6 and end["aux loss/1"] < end["aux loss/0.1"] < end["none"]
    assert end["selection bias/0.01"] < end["none"]
    assert jumps["selection bias/1"] > 2 * jumps["selection bias/0.01"]


def test_every_capacity_on_offer_drops_something():
    states = figures.follow_a_token()["states"]
    assert all((state["dropped"] == 0) == ("/none/" in key) for key, state in states.items())


@pytest.fixture(scope="module")
def cost_states():
    return figures.model_cost()["states"]


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("name", figures.MOE_LAYERS)
def test_the_cost_figure_agrees_with_the_command_under_it(name, mode, cost_states, capsys):
    flags = ["--training"] if mode == "training" else []
    assert main(["plan", name, "--ep", "8", "--tokens", "4", "--json", *flags]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert cost_states[f"{name}/{mode}/8/4"] == {
        "memory": plan["memory_bytes_per_rank"]["total"],
        "sent": plan["wire_bytes_per_rank"]["total"],
        "flops": 4 * plan["flops_per_token"],
        "touched": round(plan["experts_touched"]["32"], 1),
        "reach": round(plan["ranks_per_token"], 1),
    }
