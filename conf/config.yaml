# Every setting and its default. docs/settings.md explains them.
defaults:
  - common
  - model: resnet18
  - dataset: digits
  - optimizer: adamw
  - scheduler: cosine
  - loss: cross_entropy
  - task: auto
  - adapter: none
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

mode: train         # train, inference
trial: null         # for inference: the trial whose model, data and weights to use

device: auto        # auto, mps, cuda, cuda:N, gpu (either), cpu
precision: ${if_adapter:auto,fp32} # fp32, bf16, fp16; auto: bf16 on a GPU that has it
tf32: false         # let CUDA round fp32 products to TF32
batch: ${if_packed:4,${if_hf:8,64}} # samples per micro-batch
accumulation: 1     # micro-batches per optimizer step

lr: ${oc.select:optimizer.lr,0.001}
decay: all          # what weight decay acts on: all, matrices
clip: ${if_hf:1.0,null} # largest gradient norm
ema: null           # decay of averaged weights, such as 0.999
augment: none       # none, crop, flip, crop_flip
resized_crop: null  # the least share of the image that a random resized crop keeps; true: 0.08
randaugment: null   # its magnitude, 0 to 30; true: 9
randaugment_ops: 2
mixup: 0.0          # its alpha; true: 0.2
cutmix: 0.0         # its alpha; true: 1
transform: null     # your own for training images: {_target_: ...}
balance: none       # for rare classes: none, sampling, weights
epochs: ${if_table:30,4}
steps: null         # optimizer steps; when set, decides the length
stop_after: null    # seconds of timed steps, after which the trial evaluates and ends
seed: 0
shuffle: true       # true, false, global
drop_last: false
data_dir: null      # $RUNNER_DATA, else the user's cache folder

eval_every: null    # steps between evaluations; null: each epoch
log_every: null     # steps per point of the loss curve
metrics: []         # further scores, such as [f1,auroc]
monitor: null       # the score that ranks trials and picks best.pt; null: the task's own
patience: null      # evaluations without gain before the trial stops
target_accuracy: null
stop_at_target: false
untimed_steps: 3    # first steps that count as warm-up

engine: fast        # fast, plain
compile: ${if_mlx:true,false}
speedups:           # null follows `engine`
  resident_data: null
  batched_transforms: null
  fused_optimizer: null
  deferred_loss: null
  channels_last: null
  cuda_graph: null
  cudnn_benchmark: null
  keep_freed_memory: null
  flush_denormals: null
  split_by_length: null
workers: null       # DataLoader processes, where a loader is used; or all
persistent_workers: true
threads: null       # CPU threads

activations: keep   # keep, recompute, host (CUDA), disk, both
offload:
  blocks: null      # modules to recompute, by name; null finds them
  dir: null         # where activations=disk writes; null: the working directory
  optimizer_state: null # on disk too, between updates; null: where that costs little
  release_memory: null  # CPU: give freed tensors back at once; null: unless activations=keep
memory_limit: null  # such as 8GB

framework: torch    # torch, keras, mlx
keras:
  backend: null     # tensorflow, torch; null: tensorflow, unless this Python runs Keras and lacks it
  python: null      # the Python or environment that has Keras; null: $RUNNER_KERAS_PYTHON, else this one

repeats: 1          # separate processes per setting; auto: until each speed has its verdict
max_repeats: 15     # the most that repeats=auto gives a setting
margin: 0.05        # the smallest difference that matters; within it, the verdict is `same`
folds: null         # k of a k-fold cross-validation
experiment: null    # an overlay of settings from conf/experiment/, such as debug
name: null          # of the sweep, and of its folder in outputs/
objective: loss     # of a search: loss, any other score, speed, latency, time_to_target, memory, energy, power
profile: false      # profile a few steps apart from the timed ones
profiler:
  steps: 5
  signposts: false      # MPS: mark the steps for Instruments
  metal_capture: false  # MPS: write a .gputrace for Xcode
verify: false       # first compare one step on the device with the CPU
hooks: {}           # your own code, by name: {_target_: ...}

parallel: 1         # trials at once on this machine, each on a GPU of its own if there is one
streams: auto       # trials side by side on one CUDA GPU, without speeds; auto: small ones, in a search for a score
processes: null     # per trial, with DistributedDataParallel; null: 1, or all that torchrun started
isolation: auto     # auto: trials share a warm process where that changes no figure; process: a fresh one each
launcher: local     # local, slurm
slurm:              # per job; null leaves it to the cluster
  partition: null
  account: null
  gpus: null        # null: one per process with device=cuda, else none
  cpus: null
  memory: null      # such as 32G
  time: null        # minutes, or 1:30:00
  at_once: null     # the most jobs to run at a time
  options: {}       # any other of sbatch's, by name

timeout: null       # seconds per trial
stall_timeout: 1800 # seconds without a sign of life
checkpoint_every: 60  # seconds between the states that `resume` continues from
state_limit: 2GB    # disk per sweep for the final states that `continue` needs; null keeps none

mps:
  memory_fraction: 1.0  # cap, as a share of Metal's recommended maximum
  fallback: false       # run operators that MPS lacks on the CPU

tracking:
  uri: null         # $MLFLOW_TRACKING_URI, else SQLite in outputs/
  experiment: null  # $MLFLOW_EXPERIMENT_NAME or $MLFLOW_EXPERIMENT_ID, else runner
  log_model: false  # also log each trained model, for the registry and `mlflow models serve`

hydra:
  job:
    name: runner
  output_subdir: null
  help:
    template: |
      runner trains PyTorch models on MPS, CUDA and CPU, and measures their speed and memory.

      == Commands ==
      python -m runner [key=value ...]         train; a value such as a,b,c sweeps
      python -m runner recipe=NAME             run a published benchmark, with a verdict
      python -m runner tune [key=value ...]    find the fastest setting that fits
      python -m runner resume [SWEEP]          continue a sweep that was stopped
      python -m runner rerun TRIAL             train it again, with its stored code
      python -m runner continue TRIAL epochs=N train it further
      python -m runner extend SWEEP key=value  add values to a finished grid
      python -m runner compare [SWEEP ...]     compare trials, also across machines
      python -m runner doctor [key=value ...]  check the devices, or a model's step
      python -m runner predict TRIAL INPUT     answer with a trained model, as CSV
      python -m runner evaluate TRIAL          score it, on its own or on other data
      python -m runner export TRIAL            write it for a phone, or as ONNX
      python -m runner ui [SWEEP]              open a sweep in MLflow
      python -m runner sync [SWEEP ...]        rebuild MLflow from the files
      python -m runner best [SWEEP]            show the winner, and the command that repeats it
      python -m runner list [sweeps]           show the models, datasets and recipes, or the sweeps
      python -m runner clean [SWEEP ...]       free the disk that weights and caches take
      python -m runner delete SWEEP            remove a sweep and its MLflow runs

      Example: python -m runner model=resnet18 device=mps -m batch=32,64,128

      == Groups (group=option) ==
      $APP_CONFIG_GROUPS

      == Settings (key=value) ==
      $CONFIG
      Hydra's flags work in any position: --cfg job prints the settings, --hydra-help lists the rest.
