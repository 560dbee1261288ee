from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from moe_ref import MoEConfig, MoELayer, record_routing, replay_routing
from moe_ref.control import RoutingTrace

IDS = torch.tensor([[0, 1], [2, 3], [3, 0]])


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_file_loads(version):
    """Each fixture was written by the release that brought its version. Never write it again."""
    trace = RoutingTrace.load(Path(__file__).with_name(f"trace_v{version}.safetensors"))
    assert trace.num_experts == {"layers.0.mlp": 4, "layers.1.mlp": 300, "never.ran": 4}
    assert {name: ids.tolist() for name, ids in trace.expert_ids.items()} == {
        "layers.0.mlp": [[0, 1], [2, 3], [4, 4]],
        "layers.1.mlp": [[299], [0], [7]],
    }
    assert trace.lengths.tolist() == [1, 2] and trace.token_ids.tolist() == [5, 6, -1]
    assert trace.generated.tolist() == [False, True]


@pytest.mark.parametrize("experts", [4, 255, 256, 2**15 - 1, 2**15])
def test_the_empty_id_survives_at_every_width(experts, tmp_path):
    ids = torch.tensor([[experts, experts - 1], [0, 1]])
    RoutingTrace({"": ids, "é": ids}, {"": experts, "é": experts}, torch.tensor([2])).save(
        tmp_path / "t"
    )
    trace = RoutingTrace.load(tmp_path / "t")
    assert torch.equal(trace.expert_ids[""], ids) and torch.equal(trace.expert_ids["é"], ids)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.data())
def test_select_is_list_indexing(lengths, data):
    ids = torch.arange(sum(lengths))[:, None]
    picks = data.draw(st.lists(st.integers(-len(lengths), len(lengths) - 1), max_size=6))
    part = RoutingTrace({"a": ids}, {"a": 99}, torch.tensor(lengths), ids[:, 0]).select(picks)
    expected = [n for pick in picks for n in ids[:, 0].split(lengths)[pick].tolist()]
    assert part.expert_ids["a"][:, 0].tolist() == part.token_ids.tolist() == expected


def test_bad_values_are_refused():
    three = torch.tensor([3])
    for arguments, message in [
        (({"a": IDS}, {"a": 2}, three), r"must lie in 0\.\.1"),
        (({"a": IDS}, {"a": 4}, torch.tensor([2])), r"shape \[2, K\]"),
        (({"a": IDS}, {"a": 4}, torch.tensor([4, -1])), "0 or more"),
        (({"a": IDS}, {}, three), r"num_experts\['a'\]"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            RoutingTrace(*arguments)
    trace = RoutingTrace({"a": IDS}, {"a": 4}, three)
    with pytest.raises(ValueError, match=r"samples must lie in 0\.\.0"):
        trace.sample(1)
    with pytest.raises(AttributeError, match="weights"):
        trace.weights  # noqa: B018


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "tensors of a trace"),
        ({"format": "moe_ref.RoutingTrace", "version": "3"}, "reads versions 1 and 2, got 3"),
        ({"format": "moe_ref.RoutingTrace", "version": "2"}, "its checksum is missing"),
        ({"format": "moe_ref.RoutingTrace", "version": "1", "layers": "[]"}, "lengths"),
    ],
)
def test_other_files_are_refused(metadata, message, tmp_path):
    save_file({"x": IDS}, tmp_path / "t", metadata)
    with pytest.raises(ValueError, match=message):
        RoutingTrace.load(tmp_path / "t")
    torch.save(IDS, tmp_path / "t")
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        RoutingTrace.load(tmp_path / "t")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    trace = RoutingTrace({"a": IDS}, {"a": 4}, torch.tensor([3]))
    trace.save(tmp_path / "t")

    def disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        trace.select([]).save(tmp_path / "t")
    assert len(RoutingTrace.load(tmp_path / "t")) == 1 and len(list(tmp_path.iterdir())) == 1


def test_no_damaged_byte_loads(tmp_path):
    whole = Path(__file__).with_name("trace_v2.safetensors").read_bytes()
    for index in range(len(whole)):
        data = bytearray(whole)
        data[index] ^= 1
        (tmp_path / "t").write_bytes(data)
        with pytest.raises(ValueError, match=r"t is (damaged|not a usable)"):
            RoutingTrace.load(tmp_path / "t")


def test_a_layer_whose_name_is_damaged_is_not_dropped_from_a_version_1_file(tmp_path):
    whole = Path(__file__).with_name("trace_v1.safetensors").read_bytes()
    (tmp_path / "t").write_bytes(whole.replace(b"expert_ids.1", b"expert_idz.1"))
    with pytest.raises(ValueError, match=r"belong to no layer: \['expert_idz.1'\]"):
        RoutingTrace.load(tmp_path / "t")


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (MoELayer(MoEConfig(8, 4, 6, 2)) for _ in range(2))

    def forward(self, x):
        return torch.stack([layer(x).routing.expert_ids for layer in self.children()], dim=1)


@pytest.mark.parametrize(("fill", "dtype"), [(0, np.uint8), (0, np.uint16), (-1, np.int32)])
def test_a_samplers_fill_is_refused_or_left_to_the_router(fill, dtype):
    model, x = TwoLayers(), torch.randn(2, 3, 8)
    own = model(x).view(2, 3, 2, 2)
    sampled = ((own + 1) % 6).numpy().astype(dtype)
    sampled[0, 2] = fill
    samples = [sampled[0], sampled[1, :2]]  # one fills its last token in, and one leaves it out
    with pytest.raises(ValueError, match=rf"\[{fill}, {fill}\] for token 2.*fill=.route"):
        RoutingTrace.from_sampler(model, samples)
    with replay_routing(model, RoutingTrace.from_sampler(model, samples, fill="route")):
        replayed = model(x).view(2, 3, 2, 2)
    assert torch.equal(replayed, torch.cat([(own[:, :2] + 1) % 6, own[:, 2:]], dim=1))


@pytest.mark.parametrize("sample", [IDS, torch.ones(3, 3, 2).long(), torch.ones(3, 2, 2)])
def test_a_samplers_ids_must_fit_the_model(sample):
    with pytest.raises(ValueError, match=r"samples\[0\] must be integers of shape \[tokens, 2, K"):
        RoutingTrace.from_sampler(TwoLayers(), [sample])


def test_a_callers_repeated_ids_are_recorded_stored_and_replayed(tmp_path):
    layer, x, ids = MoELayer(MoEConfig(8, 4, 6, 2)), torch.randn(1, 8), torch.tensor([[5, 5]])
    with record_routing(layer) as trace:
        layer(x, expert_ids=ids)
    trace.save(tmp_path / "t")
    with replay_routing(layer, RoutingTrace.load(tmp_path / "t").select([0])):
        assert torch.equal(layer(x).routing.expert_ids, ids)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_unsigned_ids_replay_and_their_largest_value_is_the_placeholder(dtype):
    layer, x = MoELayer(MoEConfig(8, 4, 4, 2)), torch.randn(3, 8)
    stored = np.array([[3, 1], [0, 2], [-1, -1]]).astype(dtype)
    expected = [[3, 1], [0, 2], layer(x).routing.expert_ids[2].tolist()]
    lengths = torch.tensor([3], dtype=getattr(torch, dtype))
    for trace in (
        RoutingTrace({"": torch.from_numpy(stored)}, {"": 4}, lengths, fill="route"),
        RoutingTrace.from_sampler(layer, [stored[:, None]], fill="route"),
    ):
        with replay_routing(layer, trace):
            assert layer(x).routing.expert_ids.tolist() == expected


def test_the_largest_uint8_is_an_expert_if_there_are_256():
    ids = {"": torch.tensor([[255, 0]], dtype=torch.uint8)}
    assert RoutingTrace(ids, {"": 256}, torch.tensor([1])).expert_ids[""].tolist() == [[255, 0]]
