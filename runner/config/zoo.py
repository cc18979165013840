"""torchvision's models as options of the `model` group, listed here so that no torch is imported."""

from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.spec.components import TORCHVISION, TORCHVISION_SEGMENTER

# The models by their smallest input side in pixels. Below it, strides and pooling leave an empty feature map.
_BY_MIN_SIZE = {
    1: """
        efficientnet_b0 efficientnet_b1 efficientnet_b2 efficientnet_b3 efficientnet_b4 efficientnet_b5
        efficientnet_b6 efficientnet_b7 efficientnet_v2_l efficientnet_v2_m efficientnet_v2_s
        mnasnet0_5 mnasnet0_75 mnasnet1_0 mnasnet1_3 mobilenet_v2 mobilenet_v3_large mobilenet_v3_small
        regnet_x_16gf regnet_x_1_6gf regnet_x_32gf regnet_x_3_2gf regnet_x_400mf regnet_x_800mf regnet_x_8gf
        regnet_y_128gf regnet_y_16gf regnet_y_1_6gf regnet_y_32gf regnet_y_3_2gf regnet_y_400mf
        regnet_y_800mf regnet_y_8gf resnet101 resnet152 resnet18 resnet34 resnet50 resnext101_32x8d
        resnext101_64x4d resnext50_32x4d shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5
        shufflenet_v2_x2_0 wide_resnet101_2 wide_resnet50_2
    """,
    4: "swin_b swin_s swin_t swin_v2_b swin_v2_s swin_v2_t",
    15: "googlenet",
    17: "squeezenet1_1",
    21: "squeezenet1_0",
    29: "densenet121 densenet161 densenet169 densenet201",
    32: """
        convnext_base convnext_large convnext_small convnext_tiny
        vgg11 vgg11_bn vgg13 vgg13_bn vgg16 vgg16_bn vgg19 vgg19_bn
    """,
    63: "alexnet",
    75: "inception_v3",
}
# These models cut the image into patches or windows, so its side must be a multiple of their size.
_BY_SIZE_MULTIPLE = {14: "vit_h_14", 16: "vit_b_16 vit_l_16", 32: "vit_b_32 vit_l_32", 224: "maxvit_t"}

CLASSIFIERS: dict[str, dict[str, int]] = {
    name: {key: size}
    for key, table in (("min_size", _BY_MIN_SIZE), ("size_multiple", _BY_SIZE_MULTIPLE))
    for size, names in table.items()
    for name in names.split()
}
_WITH_AUXILIARY_HEAD = """
    deeplabv3_mobilenet_v3_large deeplabv3_resnet101 deeplabv3_resnet50 fcn_resnet101 fcn_resnet50
"""
SEGMENTERS: dict[str, dict[str, bool]] = {
    **{name: {"aux_loss": False} for name in _WITH_AUXILIARY_HEAD.split()},
    "lraspp_mobilenet_v3_large": {},
}
# Each model's settings, as its YAML file would have them.
MODELS: dict[str, dict[str, Any]] = {
    name: {"_target_": target, "architecture": name, **settings}
    for target, models in ((TORCHVISION, CLASSIFIERS), (TORCHVISION_SEGMENTER, SEGMENTERS))
    for name, settings in models.items()
}


class TorchvisionSource(ConfigSource):
    """Appears to Hydra as a folder with a file `model/<name>.yaml` for each model."""

    @staticmethod
    def scheme() -> str:
        return "torchvision"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") in ("", "model")

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        return group == "model" and name in MODELS

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            raise ConfigLoadError(f"Config not found: {config_path}")
        name = config_path.removesuffix(".yaml").removeprefix("model/")
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.create(MODELS[name]), {"package": None}
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "":
            return [] if results_filter is ObjectType.CONFIG else ["model"]
        return [] if results_filter is ObjectType.GROUP else sorted(MODELS)
