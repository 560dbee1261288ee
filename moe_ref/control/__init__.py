"""Observe or change a model's routing: record, replay, bypass, override and calibrate."""

from moe_ref.control.bypass import bypass_routing
from moe_ref.control.calibration import LayerReport, LayerStatistics, calibrate
from moe_ref.control.override import override_routing
from moe_ref.control.recording import record_routing
from moe_ref.control.replay import replay_routing
from moe_ref.control.trace import RoutingTrace

__all__ = [
    "LayerReport",
    "LayerStatistics",
    "RoutingTrace",
    "bypass_routing",
    "calibrate",
    "override_routing",
    "record_routing",
    "replay_routing",
]
