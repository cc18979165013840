# timm's training throughput of five models at 224 pixels, in both memory layouts.
defaults:
  - config
  - override model: resnet18
  - override dataset: synthetic
  - override optimizer: sgd
  - override scheduler: constant
  - _self_

dataset: {size: 224, classes: 1000, limit: 1536, val_limit: 16}
precision: fp16
tf32: true
lr: 0.0001
steps: 50
untimed_steps: 10
eval_every: 50
speedups: {fused_optimizer: false, deferred_loss: false, cuda_graph: false}

# The source's batch is 512, except for these.
vars: {vgg16_False: 384, vgg16_True: 384, efficientnet_b0_False: 384}
batch: ${oc.select:'vars.${hydra:runtime.choices.model}_${speedups.channels_last}',512}

hydra:
  sweeper:
    params:
      model: resnet18,resnet50,mobilenet_v2,efficientnet_b0,vgg16
      speedups.channels_last: false,true

published:
  source: Ross Wightman, github.com/huggingface/pytorch-image-models, results/benchmark-train-amp-*-rtx3090.csv
  cost: 8 min on a GPU with 24 GB; with less memory, lower batch
  deviations:
    - The models are torchvision's; timm's are the same architectures, written apart.
    - Each step picks and normalises a batch on the device; the source reuses one.
    - fp16 has its loss scaler, which the source leaves out.
    - The source ran torch 1.12 with CUDA 11.3.
  references:
    - &timm
      metric: samples_per_second
      where: {model: resnet18, speedups.channels_last: false}
      value: 2764.22
      hardware: RTX 3090
      tolerance_share: 0.3
      because: >-
        Each speed is a single run with no spread, so 30% of the published figure is our choice, meant to
        leave room for another host and a later torch and still catch a gross error.
    - {<<: *timm, where: {model: resnet18, speedups.channels_last: true}, value: 3481.78}
    - {<<: *timm, where: {model: resnet50, speedups.channels_last: false}, value: 826.06}
    - {<<: *timm, where: {model: resnet50, speedups.channels_last: true}, value: 1218.01}
    - {<<: *timm, where: {model: mobilenet_v2, speedups.channels_last: false}, value: 1832.14}
    - {<<: *timm, where: {model: mobilenet_v2, speedups.channels_last: true}, value: 2313.1}
    - {<<: *timm, where: {model: efficientnet_b0, speedups.channels_last: false}, value: 1459.11}
    - {<<: *timm, where: {model: efficientnet_b0, speedups.channels_last: true}, value: 1751.72}
    - {<<: *timm, where: {model: vgg16, speedups.channels_last: false}, value: 465.36}
    - {<<: *timm, where: {model: vgg16, speedups.channels_last: true}, value: 546.06}
