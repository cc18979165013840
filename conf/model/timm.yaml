# Any of timm's classifiers: model=timm model.architecture=NAME. Needs the extra `timm`.
_target_: runner.models.published.timm_classifier
architecture: ???
