# A Hugging Face model, from the Hub or a folder: model=hf model.repo=NAME. Needs the extra `hf`.
_target_: runner.models.hf.build
repo: ???
revision: null            # a branch, a tag or a commit
pretrained: true          # false keeps the architecture, with fresh weights
trust_remote_code: false  # let the repository's own code run
config: {}                # changes to its config.json, as in +model.config.attention_dropout=0
