"""The validated settings of one trial. Their defaults are in conf/config.yaml."""

from runner.spec.components import GROUPS, Component, Download
from runner.spec.data import Shuffle
from runner.spec.device import Speedups
from runner.spec.trial import Spec, TrackingSpec
from runner.spec.values import Count, NonNegative, Settings

__all__ = [
    "GROUPS",
    "Component",
    "Count",
    "Download",
    "NonNegative",
    "Settings",
    "Shuffle",
    "Spec",
    "Speedups",
    "TrackingSpec",
]
